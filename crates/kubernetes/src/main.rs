//! `gpupool-kubernetes`: the pool as a Dynamic Resource Allocation driver.
//!
//! It must not know how a manager decides or how calls travel, and it never chooses a device: the scheduler does.

#![forbid(unsafe_code)]

mod claim;
mod controller;
mod grant;
mod order;
mod parameters;
mod plugin;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// `.internal` is set aside for private use, so the name can be nobody else's.
const DRIVER: &str = "gpupool.internal";

/// An error that is only ever printed.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Gives Kubernetes pods GPUs from a gpupool pool.
///
/// It reaches the cluster as its pod's service account, or by KUBECONFIG.
#[derive(Parser)]
#[command(name = "gpupool-kubernetes", version)]
enum Command {
    /// Publish the reserved devices and lease them for claims, with the pool's token in GPUPOOL_TOKEN
    Controller(controller::Options),
    /// Serve this node's kubelet, and give containers their claims' leases
    Plugin(plugin::Options),
}

// The plugin relies on there being one thread.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    let log = tracing_subscriber::fmt().with_target(false).log_internal_errors(false);
    log.with_writer(io::stderr).init();
    let outcome = match command {
        Command::Controller(options) => controller::run(options).await,
        Command::Plugin(options) => plugin::run(options).await,
    };
    outcome.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "gpupool-kubernetes: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn cluster() -> Result<kube::Client, Failure> {
    let client = kube::Client::try_default().await;
    Ok(client.map_err(|why| format!("no cluster; run this in a pod, or set KUBECONFIG: {why}"))?)
}

/// Ready at SIGTERM or SIGINT.
fn stopped() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// 32 hex digits that stand for the texts.
fn digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = blake3::Hasher::new();
    for text in texts {
        hasher.update(text.as_bytes()).update(&[0xff]);
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

//! The kubelet plugin: it turns a claim's lease into a spec that the container engine applies.

pub mod cdi;
mod grpc;
mod libraries;
mod messages;
mod specs;

use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use gpupool_node::{Error, Installation};
use gpupool_pool::Part;
use kube::{Api, Client, ResourceExt};
use prost::Message;
use tokio::time::{sleep, timeout};

use self::grpc::{Call, Refusal, Socket};
use self::libraries::Libraries;
use self::messages::{
    Claim, Claims, Device, PluginInfo, PrepareResponse, Prepared, RegistrationStatus,
    UnprepareResponse, Unprepared, UnpreparedClaim,
};
use self::specs::{Entry, Specs};
use crate::grant::{self, Grant};
use crate::order::Order;
use crate::{DRIVER, Failure};

/// How long a claim's lease is waited for. Kubelet waits 45 s, and then shows no reason of ours.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const WHILE_WAITING: Duration = Duration::from_millis(250);
const BETWEEN_REFRESHES: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// Kubelet's root folder, at the same path as on the host
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the container engine reads CDI specs
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi")]
    cdi_dir: PathBuf,
}

struct Plugin {
    client: Client,
    endpoint: PathBuf,
    libraries: [Libraries; 2],
    specs: Specs,
}

pub async fn run(options: Options) -> Result<(), Failure> {
    let stopped = crate::stopped()?;
    let client = crate::cluster().await?;
    let kubelet = std::path::absolute(&options.kubelet_dir)?;
    let registry = kubelet.join("plugins_registry");
    if !registry.is_dir() {
        let registry = registry.display();
        return Err(
            format!("{registry} is missing; name kubelet's folder with --kubelet-dir").into()
        );
    }
    fs::create_dir_all(&options.cdi_dir).map_err(Error::at(&options.cdi_dir))?;
    let specs = Specs(options.cdi_dir);
    let own = kubelet.join("plugins").join(DRIVER);
    let (installation, copies) = (Installation::locate()?, own.join("lib"));
    let install = |software| Libraries::install(&installation, &copies, software);
    let libraries = [install(false)?, install(true)?];
    if specs.entries()?.is_empty() {
        libraries::remove_all_but(&copies, &libraries).map_err(Error::at(&copies))?;
    }

    let plugin = Arc::new(Plugin { client, endpoint: own.join("dra.sock"), libraries, specs });
    let service = Socket::bind(plugin.endpoint.clone())?;
    // Kubelet gives this socket's path, with `%2F` for each slash, as the request's authority. Our HTTP/2 server
    // refuses a `%` in a host's name, but allows it before an `@`.
    let registration = Socket::bind(registry.join(format!("{DRIVER}@reg.sock")))?;
    tracing::info!(endpoint = %plugin.endpoint.display(), "serving");
    tokio::select! {
        error = service.serve(&plugin) => Err(error),
        error = registration.serve(&plugin) => Err(error),
        never = plugin.keep_specs_fresh() => match never {},
        () = stopped => Ok(()),
    }
}

impl Plugin {
    async fn answer(&self, call: &Call) -> Result<Vec<u8>, Refusal> {
        Ok(match call.method.as_str() {
            messages::GET_INFO => PluginInfo {
                kind: "DRAPlugin".into(),
                name: DRIVER.into(),
                endpoint: self.endpoint.to_string_lossy().into(),
                supported_versions: vec!["v1.DRAPlugin".into()],
            }
            .encode_to_vec(),
            messages::NOTIFY => {
                match call.message()? {
                    RegistrationStatus { plugin_registered: true, .. } => {
                        tracing::info!("registered")
                    }
                    RegistrationStatus { error, .. } => {
                        tracing::error!(error, "kubelet refuses the plugin")
                    }
                }
                Vec::new()
            }
            messages::PREPARE => {
                let patience = call.timeout.map_or(LONGEST_WAIT, |it| LONGEST_WAIT.min(it * 2 / 3));
                let each = call.message::<Claims>()?.claims.into_iter().map(|claim| async move {
                    let outcome = self.prepare(&claim, patience).await;
                    let error = log(&claim, "prepare", outcome.as_ref().err());
                    (claim.uid, Prepared { devices: outcome.unwrap_or_default(), error })
                });
                PrepareResponse { claims: join_all(each).await.into_iter().collect() }
                    .encode_to_vec()
            }
            messages::UNPREPARE => {
                let each = call.message::<Claims>()?.claims.into_iter().map(|claim| {
                    let error = log(&claim, "unprepare", self.specs.remove(&claim.uid).err());
                    UnpreparedClaim { uid: claim.uid, outcome: Some(Unprepared { error }) }
                });
                UnprepareResponse { claims: each.collect() }.encode_to_vec()
            }
            _ => return Err(Refusal::Unimplemented),
        })
    }

    async fn prepare(&self, claim: &Claim, patience: Duration) -> Result<Vec<Device>, Failure> {
        let mut problem = "the API server is not answering".to_owned();
        let wait = async {
            let order = self.order(claim).await?;
            loop {
                problem = match self.parts(&order.key).await {
                    Ok(parts) => return Ok::<_, Failure>((order, parts)),
                    Err(why) => why.to_string(),
                };
                sleep(WHILE_WAITING).await;
            }
        };
        let Ok(outcome) = timeout(patience, wait).await else { return Err(problem.into()) };
        let (Order { key, devices, .. }, parts) = outcome?;
        let spec = cdi::spec(&key, &parts, &self.libraries);
        self.specs.write(&Entry { uid: claim.uid.clone(), key: key.clone() }, &spec)?;
        let devices = devices.into_iter().enumerate().map(|(number, device)| Device {
            request_names: vec![device.request().into()],
            pool_name: device.pool,
            device_name: device.name,
            cdi_device_ids: vec![cdi::id(&key, number)],
        });
        Ok(devices.collect())
    }

    /// It comes from the claim as it is now, so a pod is never given the lease of an earlier allocation.
    async fn order(&self, claim: &Claim) -> Result<Order, Failure> {
        let claims = Api::<crate::claim::Claim>::namespaced(self.client.clone(), &claim.namespace);
        let found = claims.get_opt(&claim.name).await?;
        let found = found.filter(|found| found.uid().as_ref() == Some(&claim.uid));
        let order = Order::of(&found.ok_or("the claim has been deleted or replaced")?)?;
        Ok(order.ok_or("the claim has none of the pool's devices")?)
    }

    async fn parts(&self, key: &str) -> Result<Vec<Part>, Failure> {
        let secret = grant::secrets(&self.client).get_opt(key).await?;
        let secret = secret.ok_or(
            "it has no lease yet; check that gpupool's controller runs and reaches the pool's manager",
        )?;
        let Grant { parts, problem, .. } = Grant::read(&secret)?;
        if parts.is_empty() {
            return Err(problem.unwrap_or_else(|| "its lease is still starting".into()).into());
        }
        Ok(parts)
    }

    /// A lease that was lost is taken anew, with new keys. Kubelet does not prepare a claim again for a container
    /// that it restarts, but the engine does read the spec again.
    async fn keep_specs_fresh(&self) -> Infallible {
        loop {
            sleep(BETWEEN_REFRESHES).await;
            if let Err(error) = self.refresh().await {
                tracing::warn!("cannot bring the specs up to date: {error}");
            }
        }
    }

    async fn refresh(&self) -> Result<(), Error> {
        for entry in self.specs.entries()? {
            let Ok(Ok(parts)) = timeout(LONGEST_WAIT, self.parts(&entry.key)).await else {
                continue;
            };
            let spec = cdi::spec(&entry.key, &parts, &self.libraries);
            // It may have been unprepared meanwhile. With one thread, it cannot be between these two calls.
            if self.specs.entries()?.contains(&entry) && self.specs.write(&entry, &spec)? {
                tracing::info!(claim = entry.uid, "brought a spec up to date");
            }
        }
        Ok(())
    }
}

/// Returns the error as kubelet takes it, which is empty for none.
fn log(claim: &Claim, action: &str, error: Option<impl ToString>) -> String {
    let Claim { namespace, name, .. } = claim;
    let error = error.map(|error| error.to_string());
    match &error {
        Some(error) => tracing::warn!(namespace, name, error, "cannot {action} a claim"),
        None => tracing::info!(namespace, name, "{action}d a claim"),
    }
    error.unwrap_or_default()
}

//! The checks of a pool: its manager, the way to its nodes, and a kernel.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use gpupool_pool::{Caller, NodeState, Status, StatusQuery};

use super::{Checkup, print};
use crate::Failure;
use crate::pool::Pool;

/// How many nodes are tried at once.
const BATCH: usize = 64;

impl Checkup<'_> {
    pub(super) fn pool(&mut self, pool: &Pool) {
        let timeout = self.options.timeout();
        let answer = ask(pool, timeout);
        let shown = answer.as_ref().map(|(caller, _)| {
            format!("{} knows this token as {} ({})", pool.url, caller.name, caller.role)
        });
        let remedy = "check that the manager listens on an address that this machine can reach \
                      (its default is loopback), and log in with a token that its operator gave you";
        self.report("manager", shown, remedy);
        let Ok((_, status)) = answer else { return };
        if let Some(why) = &status.storage_error {
            self.report("manager's disk", Err::<&str, _>(why), "free space in its state folder");
        }

        let nodes =
            Vec::from_iter(status.nodes.iter().filter(|node| node.state == NodeState::Ready));
        let mut faults = Vec::new();
        for batch in nodes.chunks(BATCH) {
            thread::scope(|scope| {
                let tries =
                    batch.iter().map(|node| (node, scope.spawn(|| dial(&node.address, timeout))));
                for (node, attempt) in Vec::from_iter(tries) {
                    if let Ok(Err(error)) = attempt.join() {
                        faults.push(format!(
                            "cannot reach {} at {}: {error}",
                            node.name, node.address
                        ));
                    }
                }
            });
        }
        let (outcome, remedy) = if nodes.is_empty() {
            (
                Err("none is ready".to_owned()),
                "see `gpupool status`; `gpupool node --join` adds one",
            )
        } else if faults.is_empty() {
            let (ready, all) = (nodes.len(), status.nodes.len());
            (Ok(format!("{ready} of {all} ready, and reached from here")), "")
        } else {
            (
                Err(faults.join("; ")),
                "start each node with --listen 0.0.0.0:7470, and open that port",
            )
        };
        if !self.report("nodes", outcome, remedy) {
            return;
        }
        super::libraries::report(&Vec::from_iter(nodes.iter().map(|it| (&*it.name, it.versions))));
        // A pool that has real GPUs leases only those.
        let software = status.nodes.iter().all(|node| node.software);
        if !nodes.iter().any(|node| node.software == software && node.free > 0) {
            return print("skip", "kernel in the pool", "no device is free");
        }
        let remedy = "see `gpupool status` and `gpupool quota`, and read the node's log";
        self.kernel(
            "kernel in the pool",
            &["--route=tcp", "--pool", &pool.url.to_string()],
            remedy,
        );
    }
}

fn ask(pool: &Pool, timeout: Duration) -> Result<(Caller, Status), Failure> {
    let mut client = pool.client()?;
    client.set_timeout(timeout);
    Ok((client.whoami()?, client.status(&StatusQuery { node: None, max_devices: Some(0) })?))
}

fn dial(address: &str, timeout: Duration) -> io::Result<()> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for candidate in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, timeout).map(drop));
    }
    outcome
}

//! Which route a program's calls take to each part of its lease. A pure decision.

use gpupool_pool::granted::Route;
use gpupool_wire::control::Driver;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Choice {
    /// direct for NVIDIA GPUs on this machine where it is allowed, else shm, else tcp
    #[default]
    Auto,
    /// The program loads the driver itself; nothing is enforced
    Direct,
    /// Through a worker on this machine, over shared memory
    Shm,
    /// Through a worker anywhere, over TLS
    Tcp,
}

#[derive(Debug)]
pub enum Plan<'a> {
    Direct(&'a Driver),
    /// One route for each part.
    Workers(Vec<Route>),
}

impl Plan<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Direct(_) => "direct",
            Self::Workers(routes) if !routes.contains(&Route::Tcp) => "shm",
            Self::Workers(routes) if !routes.contains(&Route::Shm) => "tcp",
            Self::Workers(_) => "shm+tcp",
        }
    }
}

/// `direct` is the node's driver, if the lease may load it. `is_local` says of each part whether its node is on this
/// machine and in this network namespace.
pub fn choose<'a>(
    choice: Choice,
    direct: Option<&'a Driver>,
    software: bool,
    is_local: &[bool],
) -> Result<Plan<'a>, &'static str> {
    let all_local = !is_local.contains(&false);
    match (choice, direct.filter(|_| all_local && is_local.len() == 1)) {
        (Choice::Direct | Choice::Shm, _) if !all_local => {
            Err("that route needs the node to be on this machine and in this network namespace, \
                 and it is not; use --route tcp or auto")
        }
        (Choice::Direct, _) if is_local.len() > 1 => Err(
            "the lease is spread over several nodes, which takes workers; use --route shm or auto",
        ),
        (Choice::Direct, None) => Err("this node does not allow the direct route; \
                                       use --route shm, or start the node with --allow-direct"),
        (Choice::Direct, Some(driver)) => Ok(Plan::Direct(driver)),
        (Choice::Auto, Some(driver)) if !software => Ok(Plan::Direct(driver)),
        _ => {
            let route =
                |&local| if local && choice != Choice::Tcp { Route::Shm } else { Route::Tcp };
            Ok(Plan::Workers(is_local.iter().map(route).collect()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case() {
        // Which parts are local, direct allowed, software; then the outcome of auto, direct, shm and tcp.
        let cases: [(&[bool], _, _, _); 8] = [
            (&[true], true, false, "direct direct shm tcp"),
            (&[true], true, true, "shm direct shm tcp"),
            (&[true], false, false, "shm - shm tcp"),
            (&[true], false, true, "shm - shm tcp"),
            (&[false], true, false, "tcp - - tcp"),
            (&[false], false, true, "tcp - - tcp"),
            (&[true, true], true, false, "shm - shm tcp"),
            (&[true, false], true, false, "shm+tcp - - tcp"),
        ];
        let driver = Driver { library: "libcuda.so.1".into(), soft_config: None };
        for (is_local, allowed, software, expected) in cases {
            let outcome = |choice| {
                let plan = choose(choice, allowed.then_some(&driver), software, is_local);
                plan.map_or("-", |plan| plan.name())
            };
            let choices = [Choice::Auto, Choice::Direct, Choice::Shm, Choice::Tcp];
            assert_eq!(choices.map(outcome).join(" "), expected);
        }
    }
}

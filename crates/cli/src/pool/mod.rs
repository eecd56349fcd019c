//! The commands that speak to a pool's manager, and how they and `run` find it.

mod accounts;
mod login;
mod status;
pub mod table;
mod upkeep;

use std::path::PathBuf;
use std::{env, fs, io};

use gpupool_pool::{Client, Url};
use gpupool_wire::Token;

use self::login::Logins;
use crate::Failure;

pub const URL_VARIABLE: &str = "GPUPOOL_URL";
pub const TOKEN_VARIABLE: &str = "GPUPOOL_TOKEN";
/// Where the operator's guide has a manager keep its state.
const SYSTEM_STATE: &str = "/var/lib/gpupool/manager";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a pool's URL and your token, which is read from GPUPOOL_TOKEN or stdin
    Login {
        /// Such as https://pool.example:7471, or just the host
        url: Url,
    },
    /// Forget a stored login
    Logout {
        /// [default: that of the last login]
        url: Option<Url>,
    },
    /// Show a pool's nodes, devices, leases and queue
    Status(status::Options),
    /// Create, list and revoke a pool's tokens
    Token(accounts::TokenOptions),
    /// Show quotas, or set how many GPUs a user may hold at once
    Quota(accounts::QuotaOptions),
    /// Show who used what, for how long
    Usage(accounts::UsageOptions),
    /// End a lease: one of yours, or as an admin anyone's
    Release(upkeep::LeaseOptions),
    /// Stop new leases on a node, and let those that it has finish
    Drain(upkeep::NodeOptions),
    /// Let a drained node take leases again
    Undrain(upkeep::NodeOptions),
    /// Take a node out of the queue, and let Kubernetes hand out its devices
    Reserve(upkeep::ReserveOptions),
    /// Give a reserved node back to the queue
    Unreserve(upkeep::NodeOptions),
    /// Remove a lost node from the pool
    Forget(upkeep::NodeOptions),
    /// Show or change a pool's longest and idle times, and its spares
    Settings(upkeep::SettingsOptions),
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Login { url } => login::login(url),
        Command::Logout { url } => login::logout(url),
        Command::Status(options) => status::run(&options),
        Command::Token(options) => accounts::token(options),
        Command::Quota(options) => accounts::quota(&options),
        Command::Usage(options) => accounts::usage(&options),
        Command::Release(options) => upkeep::release(&options),
        Command::Drain(options) => upkeep::drain(&options, Client::drain),
        Command::Undrain(options) => upkeep::drain(&options, Client::undrain),
        Command::Reserve(options) => upkeep::reserve(options),
        Command::Unreserve(options) => upkeep::unreserve(&options),
        Command::Forget(options) => upkeep::forget(&options),
        Command::Settings(options) => upkeep::settings(&options),
    }
}

pub struct Pool {
    pub url: Url,
    pub token: Token,
}

impl Pool {
    /// The pool that `flag`, the environment or the last login names, in that order.
    pub fn find(flag: Option<&Url>) -> Result<Option<Self>, Failure> {
        let mut url = flag.cloned();
        if let (None, Some(text)) = (&url, variable(URL_VARIABLE)) {
            url = Some(text.parse().map_err(|why| format!("{URL_VARIABLE}: {why}"))?);
        }
        match (url, token_in_environment().transpose()) {
            (Some(url), Some(token)) => Ok(Some(Self { url, token: token? })),
            (Some(url), None) => match Logins::read()?.0.into_iter().find(|it| it.url == url) {
                None => Err(format!(
                    "there is no token for {url}; run `gpupool login {url}`, or set {TOKEN_VARIABLE}"
                )
                .into()),
                stored => Ok(stored),
            },
            (None, token) => match (Logins::read()?.0.into_iter().next(), token) {
                (Some(stored), Some(token)) => Ok(Some(Self { token: token?, ..stored })),
                (stored, _) => Ok(stored),
            },
        }
    }

    /// The manager whose state is in one of the usual folders of this machine, as its admin.
    fn on_this_machine() -> Result<Option<Self>, Failure> {
        let own =
            home_folder("XDG_STATE_HOME", ".local/state").map(|it| it.join("gpupool/manager"));
        for folder in own.into_iter().chain([SYSTEM_STATE.into()]) {
            let read = |name| fs::read_to_string(folder.join(name));
            match read("url").and_then(|url| Ok((url, read("admin.token")?))) {
                Ok((url, admin)) => {
                    let token = token_in_environment()?.map_or_else(|| admin.parse(), Ok)?;
                    return Ok(Some(Self { url: url.parse()?, token }));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    let folder = folder.display();
                    let remedy = "use sudo, or run `gpupool login URL`";
                    return Err(
                        format!("cannot read the manager's {folder}: {error}; {remedy}").into()
                    );
                }
            }
        }
        Ok(None)
    }

    pub fn client(&self) -> Result<Client, Failure> {
        Ok(Client::new(self.url.clone(), self.token.clone())?)
    }
}

#[derive(clap::Args)]
struct Target {
    /// The manager [default: GPUPOOL_URL, the last login, or one on this machine]
    #[arg(long, value_name = "URL", global = true)]
    pool: Option<Url>,
}

impl Target {
    fn client(&self) -> Result<Client, Failure> {
        let pool = match Pool::find(self.pool.as_ref())? {
            None => Pool::on_this_machine()?,
            named => named,
        };
        let remedy = format!("run `gpupool login URL`, or set {URL_VARIABLE} and {TOKEN_VARIABLE}");
        pool.ok_or(format!("no pool is named; {remedy}"))?.client()
    }
}

pub fn token_in_environment() -> Result<Option<Token>, Failure> {
    let token = variable(TOKEN_VARIABLE).map(|text| text.parse()).transpose();
    Ok(token.map_err(|why| format!("{TOKEN_VARIABLE}: {why}"))?)
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
}

/// The folder that an XDG variable names, or its default below the home folder.
pub fn home_folder(variable: &str, default: &str) -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(default)))
}

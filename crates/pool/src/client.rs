//! A blocking client with a method for each route.

use std::time::Duration;

use gpupool_wire::Token;
use hyper::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

use crate::connection::setup;
use crate::{
    Caller, Connection, CreatedToken, Error, Holder, Id, Lease, LeaseRequest, NewToken, NodeStatus,
    Quota, QuotaChange, Reservation, Sample, Settings, SettingsChange, Status, StatusQuery,
    TokenInfo, Url, Usage, UsageQuery,
};

const NO_BODY: Option<&()> = None;

/// It makes one call at a time on the calling thread, and connects at the first.
pub struct Client {
    connection: Connection,
    runtime: Option<Runtime>,
}

impl Client {
    pub fn new(url: Url, token: Token) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(setup)?;
        Ok(Self { connection: Connection::new(url, token), runtime: Some(runtime) })
    }

    pub fn url(&self) -> &Url {
        &self.connection.url
    }

    /// Until it has, no request of this client's can have reached the manager.
    pub fn has_connected(&self) -> bool {
        self.connection.has_connected
    }

    /// The longest that a call may take. A long poll needs more than [`crate::LONGEST_POLL`].
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.connection.timeout = timeout;
    }

    pub fn whoami(&mut self) -> Result<Caller, Error> {
        self.call(Method::GET, "/v1/whoami", NO_BODY)
    }

    /// Asks for a lease or joins one. Unless it comes back active or ended, go on with [`Self::hold`].
    pub fn lease(&mut self, request: &LeaseRequest) -> Result<Lease, Error> {
        self.call(Method::POST, "/v1/leases", Some(request))
    }

    /// Keeps a lease, or a place in the queue, alive. Call it again as soon as it returns.
    pub fn hold(&mut self, lease: Id, holder: &Holder) -> Result<Lease, Error> {
        self.call(Method::POST, &format!("/v1/leases/{lease}/hold"), Some(holder))
    }

    /// Stops holding a lease. If no holder is left it ends, and this waits for its devices to be free.
    pub fn leave(&mut self, lease: Id, holder: &str) -> Result<(), Error> {
        let holder = Holder { holder: holder.to_owned(), ..Holder::default() };
        self.call(Method::POST, &format!("/v1/leases/{lease}/leave"), Some(&holder))
    }

    /// Ends a lease for all of its holders.
    pub fn release(&mut self, lease: Id) -> Result<(), Error> {
        self.call(Method::DELETE, &format!("/v1/leases/{lease}"), NO_BODY)
    }

    pub fn status(&mut self, query: &StatusQuery) -> Result<Status, Error> {
        let query = query_string(&[
            ("node", query.node.clone()),
            ("max_devices", query.max_devices.map(|most| most.to_string())),
        ]);
        self.call(Method::GET, &format!("/v1/status{query}"), NO_BODY)
    }

    pub fn history(&mut self) -> Result<Vec<Sample>, Error> {
        self.call(Method::GET, "/v1/history", NO_BODY)
    }

    pub fn usage(&mut self, query: &UsageQuery) -> Result<Usage, Error> {
        let query = query_string(&[
            ("user", query.user.clone()),
            ("since", query.since.map(|since| since.to_string())),
            ("limit", query.limit.map(|limit| limit.to_string())),
        ]);
        self.call(Method::GET, &format!("/v1/usage{query}"), NO_BODY)
    }

    pub fn create_token(&mut self, new: &NewToken) -> Result<CreatedToken, Error> {
        self.connection.disconnect();
        self.call(Method::POST, "/v1/tokens", Some(new))
    }

    pub fn tokens(&mut self) -> Result<Vec<TokenInfo>, Error> {
        self.call(Method::GET, "/v1/tokens", NO_BODY)
    }

    /// Also ends the token's leases, and takes out the nodes that joined with it.
    pub fn revoke_token(&mut self, token: Id) -> Result<(), Error> {
        self.call(Method::DELETE, &format!("/v1/tokens/{token}"), NO_BODY)
    }

    /// Every user's for an admin, and otherwise the caller's own.
    pub fn quotas(&mut self) -> Result<Vec<Quota>, Error> {
        self.call(Method::GET, "/v1/quotas", NO_BODY)
    }

    pub fn set_quota(&mut self, user: &str, gpus: Option<f64>) -> Result<Quota, Error> {
        self.call(Method::PUT, &format!("/v1/quotas/{}", escape(user)), Some(&QuotaChange { gpus }))
    }

    pub fn settings(&mut self) -> Result<Settings, Error> {
        self.call(Method::GET, "/v1/settings", NO_BODY)
    }

    pub fn change_settings(&mut self, change: &SettingsChange) -> Result<Settings, Error> {
        self.call(Method::PATCH, "/v1/settings", Some(change))
    }

    /// Stops new leases on a node. Those that it has go on.
    pub fn drain(&mut self, node: &str) -> Result<NodeStatus, Error> {
        self.call(Method::POST, &format!("/v1/nodes/{}/drain", escape(node)), NO_BODY)
    }

    pub fn undrain(&mut self, node: &str) -> Result<NodeStatus, Error> {
        self.call(Method::POST, &format!("/v1/nodes/{}/undrain", escape(node)), NO_BODY)
    }

    /// Gives a node's devices to an outside scheduler, or with `None` back to the queue.
    pub fn reserve(&mut self, node: &str, to: Option<&Reservation>) -> Result<NodeStatus, Error> {
        let method = if to.is_some() { Method::PUT } else { Method::DELETE };
        self.call(method, &format!("/v1/nodes/{}/reservation", escape(node)), to)
    }

    /// Forgets a node that is lost.
    pub fn remove_node(&mut self, node: &str) -> Result<(), Error> {
        self.call(Method::DELETE, &format!("/v1/nodes/{}", escape(node)), NO_BODY)
    }

    /// Runs something on the connection itself.
    pub fn drive<T>(&mut self, work: impl AsyncFnOnce(&mut Connection) -> T) -> T {
        let runtime = self.runtime.as_ref().expect("only drop takes the runtime");
        runtime.block_on(work(&mut self.connection))
    }

    fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<T, Error> {
        self.drive(async |connection| connection.call(method, path, body).await)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // A plain drop would wait for a name look-up that has timed out.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn query_string(pairs: &[(&str, Option<String>)]) -> String {
    let given = pairs.iter().filter_map(|(name, value)| Some((name, escape(value.as_ref()?))));
    let pairs = Vec::from_iter(given.map(|(name, value)| format!("{name}={value}")));
    if pairs.is_empty() { String::new() } else { format!("?{}", pairs.join("&")) }
}

/// Makes any text one segment of a path, or one value of a query.
pub(crate) fn escape(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

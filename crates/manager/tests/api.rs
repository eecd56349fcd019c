//! A real manager, over HTTPS, with nodes that only pretend to have GPUs.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use gpupool_manager::{Config, Manager, back_up};
use gpupool_pool::{
    Cause, Client, Code, Error, Holder, Id, Lease, LeaseRequest, LeaseState, Membership, Method,
    NewToken, NodeIdentity, NodeState, Problem, Role, Status, StatusQuery, UsageQuery, simulated,
};
use gpupool_wire::{Identity, Secret, Token};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const PATIENCE: Duration = Duration::from_secs(60);

struct Pool {
    manager: Manager,
    folder: TempDir,
    stop: Arc<AtomicBool>,
}

fn start(folder: &TempDir) -> Result<Manager, gpupool_manager::Error> {
    let state = folder.path().join("state");
    Manager::start(&Config { listen: "127.0.0.1:0".into(), state, timeout: PATIENCE })
}

fn connect(manager: &Manager, token: &Token) -> Client {
    let mut client =
        Client::new(manager.address.to_string().parse().unwrap(), token.clone()).unwrap();
    client.set_timeout(PATIENCE);
    client
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(20));
    }
}

fn code<T>(result: Result<T, Error>) -> Option<Code> {
    result.err()?.code()
}

fn status(client: &mut Client) -> Status {
    client.status(&StatusQuery::default()).unwrap()
}

fn request(holder: &str) -> LeaseRequest {
    LeaseRequest { holder: holder.into(), ..LeaseRequest::default() }
}

fn hold(client: &mut Client, lease: &Lease, holder: &str) -> Result<Lease, Error> {
    client.hold(
        lease.id,
        &Holder { holder: holder.into(), version: Some(lease.version), direct: false },
    )
}

fn reach(client: &mut Client, mut lease: Lease, holder: &str, state: LeaseState) -> Lease {
    eventually(|| {
        if lease.state != state {
            lease = hold(client, &lease, holder).unwrap();
        }
        (lease.state == state).then(|| lease.clone())
    })
}

fn lease(client: &mut Client, holder: &str) -> Lease {
    let asked = client.lease(&request(holder)).unwrap();
    reach(client, asked, holder, LeaseState::Active)
}

impl Pool {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { manager: start(&folder).unwrap(), folder, stop: Arc::default() }
    }

    fn admin(&self) -> Client {
        connect(&self.manager, &self.manager.admin_token)
    }

    fn token(&self, name: &str, role: Role) -> (Id, Token) {
        let created = self.admin().create_token(&NewToken { name: name.into(), role }).unwrap();
        (created.id, created.token.parse().unwrap())
    }

    fn user(&self, name: &str) -> Client {
        connect(&self.manager, &self.token(name, Role::User).1)
    }

    /// The node runs until it is refused, and its thread returns why.
    fn join(&self, name: &str, token: &Token, gpus: usize) -> thread::JoinHandle<Option<Code>> {
        let (mut client, stop) = (connect(&self.manager, token), self.stop.clone());
        let proof = Secret::random().unwrap();
        let inventory = simulated::inventory(&proof, gpus);
        let identity = NodeIdentity {
            address: "0.0.0.0:7".into(),
            fingerprint: token.fingerprint,
            proof,
            machine: None,
        };
        let mut membership = Membership::new(name, identity);
        let node = thread::spawn(move || {
            let mut orders = Vec::new();
            while !stop.load(Ordering::Relaxed) {
                let mut report = simulated::report(&inventory, &orders);
                report.devices[0].telemetry.power_watts = Some(70.0);
                match membership.beat(&mut client, &inventory, report) {
                    Ok(new) => orders = new.orders,
                    Err(error) => return error.code(),
                }
            }
            None
        });
        let mut admin = self.admin();
        let is_ready =
            |it: &gpupool_pool::NodeStatus| it.name == name && it.state == NodeState::Ready;
        eventually(|| status(&mut admin).nodes.iter().any(is_ready).then_some(()));
        node
    }

    fn with_gpus(gpus: usize) -> Self {
        let pool = Self::new();
        pool.join("a", &pool.manager.node_token, gpus);
        pool
    }

    /// Sends text as it is over TLS, and returns the start of the answer.
    fn raw(&self, request: &str) -> String {
        let (config, name) = self.manager.admin_token.fingerprint.client_config().unwrap();
        self.admin().drive(async |_| {
            let socket = TcpStream::connect(self.manager.address).await.unwrap();
            let connector = tokio_rustls::TlsConnector::from(config);
            let mut stream = connector.connect(name, socket).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
            let mut answer = vec![0; 1000];
            let size = stream.read(&mut answer).await.unwrap();
            String::from_utf8_lossy(&answer[..size]).into_owned()
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

fn send(client: &mut Client, method: &str, path: &str, body: &str) -> (u16, String) {
    let method: Method = method.parse().unwrap();
    let sent = client.drive(async |connection| connection.send(method, path, body.into()).await);
    let (status, body) = sent.unwrap();
    (status.as_u16(), String::from_utf8(body.to_vec()).unwrap())
}

#[test]
fn a_lease_is_granted_handed_on_and_recorded() {
    let pool = Pool::with_gpus(1);
    let (mut ada, mut bob) = (pool.user("ada"), pool.user("bob"));
    let first = lease(&mut ada, "one");
    assert_eq!(first.parts[0].address, "127.0.0.1:7");
    assert_eq!(ada.lease(&request("one")).unwrap().id, first.id);
    assert_eq!(code(bob.lease(&request("two"))), Some(Code::Busy));
    let second = bob.lease(&LeaseRequest { wait_ms: 600_000, ..request("two") }).unwrap();
    assert_eq!(second.waiting.as_ref().unwrap().reason, "1 GPU: 0 free");

    ada.leave(first.id, "one").unwrap();
    let second = reach(&mut bob, second, "two", LeaseState::Active);
    assert_ne!(second.parts[0].key, first.parts[0].key);
    pool.admin().release(second.id).unwrap();
    assert_eq!(hold(&mut bob, &second, "two").unwrap().ended.unwrap().cause, Cause::Admin);
    let usage = pool.admin().usage(&UsageQuery::default()).unwrap();
    assert_eq!(Vec::from_iter(usage.leases.iter().map(|it| it.user.as_str())), ["bob", "ada"]);
    assert_eq!(usage.leases[0].devices, ["a/0"]);
}

#[test]
fn a_user_cannot_see_use_or_end_anothers_lease() {
    let pool = Pool::with_gpus(1);
    let (mut ada, mut eve) = (pool.user("ada"), pool.user("eve"));
    let held = lease(&mut ada, "known");
    assert_eq!(code(hold(&mut eve, &held, "known")), Some(Code::NotFound));
    assert_eq!(code(hold(&mut pool.admin(), &held, "known")), Some(Code::NotFound));
    assert_eq!(code(eve.leave(held.id, "known")), Some(Code::NotFound));
    assert_eq!(code(eve.release(held.id)), Some(Code::NotFound));
    assert_eq!(code(eve.lease(&request("known"))), Some(Code::Busy));
    assert_eq!(send(&mut eve, "GET", "/v1/usage?user=ada", "").0, 403);
    for path in ["/v1/status", "/v1/usage", "/v1/quotas", "/v1/history", "/metrics"] {
        let (status, text) = send(&mut eve, "GET", path, "");
        assert!(
            status == 200 && !text.contains("\"ada\"") && !text.contains(&held.id.to_string()),
            "{text}"
        );
    }
    assert_eq!(status(&mut eve).devices[0].allotted, 1.0);
    assert_eq!(status(&mut ada).leases[0].state, LeaseState::Active);
}

#[test]
fn every_described_route_needs_a_token_of_its_role() {
    let pool = Pool::new();
    let unknown = Token { secret: Secret::random().unwrap(), ..pool.manager.admin_token.clone() };
    let mut stranger = connect(&pool.manager, &unknown);
    let (mut user, mut node) = (pool.user("ada"), connect(&pool.manager, &pool.manager.node_token));
    let (_, text) = send(&mut stranger, "GET", "/v1/openapi.json", "");
    let description: Value = serde_json::from_str(&text).unwrap();
    for reference in text.split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(description["components"]["schemas"][name].is_object(), "{name}");
    }

    let (mut for_users, mut for_nodes) = (Vec::new(), Vec::new());
    for (path, methods) in description["paths"].as_object().unwrap() {
        let filled = ["{id}", "{name}", "{user}"]
            .iter()
            .fold(path.clone(), |it, at| it.replace(at, "000000000000"));
        for (method, operation) in methods.as_object().unwrap() {
            let answer = |client: &mut Client| send(client, &method.to_uppercase(), &filled, "").0;
            let name = operation["operationId"].as_str().unwrap();
            assert_eq!(answer(&mut stranger), 401, "{name}");
            for_users.extend((answer(&mut user) != 403).then_some(name));
            for_nodes.extend((answer(&mut node) != 403).then_some(name));
        }
    }
    for_users.sort_unstable();
    let expected =
        "ask history hold leave metrics quotas release reserved settings status usage whoami";
    assert_eq!((for_users.join(" "), for_nodes), (expected.into(), vec!["heartbeat", "whoami"]));
    assert!(pool.raw("GET /v1/status HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 401"));

    let fingerprint = Identity::generate().unwrap().fingerprint();
    let misled = connect(&pool.manager, &Token { fingerprint, ..unknown }).whoami();
    assert!(matches!(misled, Err(Error::WrongCertificate(_))));
}

#[test]
fn revoking_a_token_ends_its_leases_or_takes_out_its_node() {
    let pool = Pool::new();
    let (node_id, node_token) = pool.token("rack", Role::Node);
    let node = pool.join("a", &node_token, 2);
    let (lost_id, lost) = pool.token("ada", Role::User);
    let (mut lost, mut kept, mut admin) =
        (connect(&pool.manager, &lost), pool.user("ada"), pool.admin());
    let (ended, other) = (lease(&mut lost, "one"), lease(&mut kept, "two"));

    admin.revoke_token(lost_id).unwrap();
    assert_eq!(code(hold(&mut lost, &ended, "one")), Some(Code::Unauthorized));
    assert_eq!(Vec::from_iter(status(&mut admin).leases.iter().map(|it| it.id)), [other.id]);
    admin.revoke_token(node_id).unwrap();
    assert_eq!(node.join().unwrap(), Some(Code::Unauthorized));
    assert_eq!(hold(&mut kept, &other, "two").unwrap().ended.unwrap().cause, Cause::NodeLost);
    let own = admin.whoami().unwrap().token;
    assert_eq!(code(admin.revoke_token(own)), Some(Code::Conflict));
    assert_eq!(admin.tokens().unwrap().len(), 3);
}

#[test]
fn bad_requests_get_a_4xx_that_says_why() {
    let pool = Pool::with_gpus(1);
    let mut admin = pool.admin();
    let nested = format!(r#"{{"holder": {}"#, "[".repeat(10_000));
    let large = format!(r#"{{"holder": "{}"}}"#, "x".repeat(4 << 20));
    let asks = [
        ("", 400, "JSON object"),
        ("{", 400, "EOF"),
        (r#"{"holder": "h", "gpu": 1}"#, 400, "unknown field `gpu`"),
        (r#"{"holder": "h", "demand": {"gpus": -1}}"#, 400, "-1"),
        (r#"{"holder": "h", "demand": {"gpus": 0}}"#, 400, "at least 1"),
        (r#"{"holder": "h", "demand": {"compute_percent": 101}}"#, 400, "1 to 100"),
        (r#"{"holder": "h", "demand": {"slice": "1g", "memory_bytes": 1}}"#, 400, "a slice or"),
        (r#"{"holder": "h", "name": "\u001b[2J"}"#, 400, "printable"),
        (r#"{"holder": "h", "timeout_ms": 1}"#, 400, "timeout_ms"),
        (r#"{"holder": "h", "demand": {"gpus": 2}}"#, 422, "1 × Simulated H100"),
        (&nested, 400, "expected a string"),
        (&large, 413, "16 KiB"),
    ];
    let others = [
        ("DELETE", "/v1/leases/nonsense", "", 400, "12 hex digits"),
        ("GET", "/v1/usage?since=yesterday", "", 400, "since"),
        ("GET", "/v1/status?node=z", "", 404, "no node called z"),
        ("PUT", "/v1/quotas/admin", "{}", 400, "missing field `gpus`"),
        ("PUT", "/v1/status", "", 405, "method"),
        ("GET", "/v2/status", "", 404, "openapi.json"),
    ];
    let asks = asks.map(|(body, status, words)| ("POST", "/v1/leases", body, status, words));
    for (method, path, body, expected, words) in asks.into_iter().chain(others) {
        let (status, text) = send(&mut admin, method, path, body);
        let problem: Problem = serde_json::from_str(&text).unwrap();
        assert!(status == expected && problem.message.contains(words), "{words}: {status} {text}");
    }
    assert!(pool.raw("nonsense\r\n\r\n").starts_with("HTTP/1.1 400"));
    let head =
        format!("POST /v1/leases HTTP/1.1\r\nauthorization: Bearer {}", pool.manager.admin_token);
    assert!(pool.raw(&format!("{head}\r\ncontent-length: 999999999999\r\n\r\n")).contains(" 413 "));
    assert!(pool.raw(&format!("{head}\r\nx: {}\r\n\r\n", "x".repeat(1 << 20))).contains(" 431 "));
    assert!(pool.raw(&format!("{head}\r\ncontent-length: 9\r\n\r\n{{")).contains(" 408 "));
    lease(&mut admin, "still works");
}

#[test]
fn too_many_requests_slow_only_their_sender() {
    let pool = Pool::new();
    let unknown = Token { secret: Secret::random().unwrap(), ..pool.manager.admin_token.clone() };
    for mut client in [pool.user("ada"), connect(&pool.manager, &unknown)] {
        let began = Instant::now();
        while code(client.whoami()) != Some(Code::TooFrequent) {
            assert!(began.elapsed() < PATIENCE);
        }
        pool.admin().whoami().unwrap();
        eventually(|| (code(client.whoami()) != Some(Code::TooFrequent)).then_some(()));
    }
}

#[test]
fn a_back_up_made_while_it_runs_is_the_whole_pool_and_has_no_token() {
    let pool = Pool::with_gpus(1);
    let (_, token) = pool.token("ada", Role::User);
    let held = lease(&mut connect(&pool.manager, &token), "job");
    pool.admin().set_quota("ada", Some(2.5)).unwrap();
    assert!(start(&pool.folder).err().unwrap().to_string().contains("is using this folder"));

    let (state, elsewhere) = (pool.folder.path().join("state"), tempfile::tempdir().unwrap());
    let copy = elsewhere.path().join("state/pool.db");
    fs::create_dir(elsewhere.path().join("state")).unwrap();
    back_up(&state, &copy).unwrap();
    assert!(back_up(&state, &state.join("pool.db")).is_err());
    let secret = token.to_string().split('.').nth(1).unwrap().to_owned();
    assert!(!String::from_utf8_lossy(&fs::read(&copy).unwrap()).contains(&secret));
    for file in fs::read_dir(state).unwrap().map(|file| file.unwrap().path()).chain([copy]) {
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600, "{file:?}");
    }

    let restored = start(&elsewhere).unwrap();
    let mut ada = connect(&restored, &token);
    assert_eq!(ada.lease(&request("job")).unwrap().parts[0].key, held.parts[0].key);
    assert_eq!(ada.quotas().unwrap()[0].gpus, Some(2.5));
    let admin_token = restored.admin_token.clone();
    drop(restored);
    assert_eq!(start(&elsewhere).unwrap().admin_token, admin_token);
}

#[test]
fn a_store_that_fails_is_reported_and_then_caught_up() {
    let pool = Pool::with_gpus(2);
    let (mut ada, mut admin) = (pool.user("ada"), pool.admin());
    let held = lease(&mut ada, "one");
    let database = rusqlite::Connection::open(pool.folder.path().join("state/pool.db")).unwrap();
    let trap =
        "CREATE TRIGGER trap BEFORE INSERT ON leases BEGIN SELECT RAISE(FAIL, 'no room'); END";
    database.execute(trap, []).unwrap();

    assert_eq!(code(ada.lease(&request("two"))), Some(Code::Storage));
    let new = NewToken { name: "bob".into(), role: Role::User };
    assert_eq!(code(admin.create_token(&new)), Some(Code::Storage));
    assert!(admin.set_quota("ada", Some(9.0)).unwrap_err().to_string().contains("in force"));
    let during = status(&mut admin);
    assert_eq!((during.leases[0].id, during.storage_error.as_deref()), (held.id, Some("no room")));

    database.execute("DROP TRIGGER trap", []).unwrap();
    eventually(|| status(&mut admin).storage_error.is_none().then_some(()));
    lease(&mut ada, "three");
    let saved: u32 =
        database.query_row("SELECT thousandths FROM quotas", [], |row| row.get(0)).unwrap();
    assert_eq!(saved, 9000);
}

#[test]
fn metrics_keep_names_as_text_and_leave_out_what_is_not_measured() {
    let pool = Pool::new();
    pool.join(r#"a"} 1 \/%"#, &pool.manager.node_token, 2);
    let mut admin = pool.admin();
    lease(&mut admin, "job");
    let (_, text) = send(&mut admin, "GET", "/metrics", "");
    let expected = [
        r#"gpupool_gpu_power_watts{node="a\"} 1 \\/%",gpu="0"} 70.0"#,
        r#"gpupool_devices{state="leased"} 1.0"#,
        "gpupool_leases_granted_total 1.0",
    ];
    assert!(expected.iter().all(|line| text.lines().any(|it| it == *line)), "{text}");
    assert_eq!(
        (text.matches("gpupool_gpu_power_watts{").count(), text.matches("sm_use").count()),
        (1, 0)
    );
}

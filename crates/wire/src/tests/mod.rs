//! Both ends of each handshake and transport, in one process.

mod handshakes;
mod links;
mod rings;
mod texts;

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::control::{LeaseKey, Reply, Request};
use crate::{
    Assignment, Channel, Endpoint, Identity, Lifeline, Link, LinkError, Orders, Part, Ticket,
    listen_locally,
};

/// Long enough that only a hang reaches it.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
enum Route {
    Shm,
    Tcp,
}

const ROUTES: [Route; 2] = [Route::Shm, Route::Tcp];

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// Takes one connection, as a node does.
type Door = Box<dyn FnOnce() -> Result<Channel, LinkError> + Send>;

fn open_door(route: Route, key: &LeaseKey) -> (Ticket, Door) {
    let (endpoint, door): (_, Door) = match route {
        Route::Shm => {
            let listener = listen_locally(&key.socket_name()).unwrap();
            (
                Endpoint::Shm,
                Box::new(move || Channel::accept_locally(listener.accept()?.0, PATIENCE)),
            )
        }
        Route::Tcp => {
            let identity = Identity::generate().unwrap();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap().to_string();
            let endpoint = Endpoint::Tcp { address, fingerprint: identity.fingerprint() };
            (
                endpoint,
                Box::new(move || {
                    Channel::accept(listener.accept()?.0, &identity.acceptor()?, PATIENCE)
                }),
            )
        }
    };
    let part = Part { endpoint, key: key.clone(), devices: vec![[7; 16]], driver_version: 13000 };
    (Ticket::new(vec![part], PATIENCE), door)
}

/// Plays the node and the worker for one client, whose reply `tamper` may change on the way.
fn serve(door: Door, key: &LeaseKey, tamper: fn(&mut Reply)) -> Result<Link, LinkError> {
    let mut client = door()?;
    assert!(
        matches!(client.receive()?, Request::Attach { proof, .. } if proof == key.client_proof())
    );
    let (mut lifeline, input) = Lifeline::new()?;
    let worker = thread::spawn(|| {
        let (assignment, _lifeline) = Assignment::receive(crate::socket::Socket::new(input))?;
        assert_eq!(assignment.run_as, Some((1, 2)));
        assignment.accept()
    });
    let orders = Orders {
        libraries: [(); 3].map(|()| Err("there is none".into())),
        driver: "libcuda.so.1".into(),
        timeout: PATIENCE,
        run_as: Some((1, 2)),
        images: None,
        limits: Vec::new(),
        peers: Vec::new(),
    };
    let handover = lifeline.assign(&orders, &client, None)?;
    let mut reply = Reply::Attached { proof: key.node_proof(), worker: 1, handover };
    tamper(&mut reply);
    client.send(&reply)?;
    drop(client);
    worker.join().unwrap()
}

/// The client's and the worker's outcome.
fn meet(route: Route, tamper: fn(&mut Reply)) -> [Result<Link, LinkError>; 2] {
    let key = LeaseKey::random().unwrap();
    let (ticket, door) = open_door(route, &key);
    let node = thread::spawn(move || serve(door, &key, tamper));
    [ticket.parts()[0].attach(PATIENCE).map(|(link, _)| link), node.join().unwrap()]
}

fn pair(route: Route) -> [Link; 2] {
    meet(route, |_| {}).map(Result::unwrap)
}

//! How a node hands a client to a new worker.
//!
//! The worker's standard input is a socket whose other end the node keeps. The orders and the
//! client's connection travel over it, and after that it is a lifeline: the worker exits when it
//! closes, however the node ended.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use crate::control::{Handover, Limits};
use crate::socket::{Deadline, Socket, wait_any};
use crate::{Channel, Heart, Identity, Link, LinkError, Peer, Pulse, Secret, shm, tcp};

/// How long a worker may outlive its client's connection before it is ended by force.
const GRACE: Duration = Duration::from_secs(2);

/// What a node tells a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub driver: PathBuf,
    pub libraries: [Result<PathBuf, String>; 3],
    pub timeout: Duration,
    pub run_as: Option<(u32, u32)>,
    pub images: Option<PathBuf>,
    pub limits: Vec<Limits>,
    /// The parts of the lease. A worker dials nothing else.
    pub peers: Vec<Peer>,
}

#[derive(Serialize, Deserialize)]
struct Meeting {
    secret: Secret,
    /// Made for this one connection, so that the node's own key never reaches a worker.
    identity: Option<Identity>,
}

/// The node's end of a worker's standard input. Dropping it ends the worker.
pub struct Lifeline(Channel);

impl Lifeline {
    /// Returns the lifeline and the descriptor to give the worker as its standard input.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(Channel::new(Socket::new(ours), None)), theirs.into()))
    }

    /// Passes `client` to the worker, which stays silent until the client speaks. The node must send
    /// the client the result, and must not read from it again.
    pub fn assign(
        &mut self,
        orders: &Orders,
        client: &Channel,
        pulse: Option<&Pulse>,
    ) -> Result<Handover, LinkError> {
        let identity = client.tls.as_ref().map(|_| Identity::generate()).transpose()?;
        let fingerprint = identity.as_ref().map(Identity::fingerprint);
        let secret = Secret::random()?;
        let meeting = Meeting { secret: secret.clone(), identity };
        self.0.set_timeout(Some(orders.timeout));
        self.0.greet()?;
        self.0.send(&(orders, meeting, pulse.is_some()))?;
        self.0.socket.send_fds(&[client.as_fd()], self.0.deadline)?;
        if let Some(pulse) = pulse {
            self.0.socket.send_fds(&[pulse.heart.as_fd()], self.0.deadline)?;
        }
        Ok(Handover { secret, fingerprint })
    }
}

/// A worker's orders and its client.
pub struct Assignment {
    /// The CUDA driver to load.
    pub driver: PathBuf,
    /// cuBLAS, cuBLASLt and cuDNN, or what to tell a program that asks for one.
    pub libraries: [Result<PathBuf, String>; 3],
    /// How long the client waits on a silent worker.
    pub timeout: Duration,
    /// The user and group to become once the driver is loaded and initialised.
    pub run_as: Option<(u32, u32)>,
    /// The folder of the node's cache of module images.
    pub images: Option<PathBuf>,
    /// One for each of the worker's devices, in their order.
    pub limits: Vec<Limits>,
    /// The parts of the lease. A worker dials nothing else.
    pub peers: Vec<Peer>,
    /// Present if the node wants to know when the lease is in use.
    pub heart: Option<Heart>,
    meeting: Meeting,
    client: Socket,
}

impl Assignment {
    /// Reads the assignment from standard input, and starts the thread that ends this process when
    /// the node is gone, or soon after the client is. The client's further connections come through the receiver.
    pub fn inherit() -> Result<(Self, mpsc::Receiver<Self>), LinkError> {
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        if rustix::net::sockopt::socket_type(&input).is_err() {
            let why = "a worker is started by a node, not by hand; try `gpupool run`";
            return Err(LinkError::invalid("standard input", why));
        }
        let (assignment, node) = Self::receive(Socket::new(input))?;
        let client = assignment.client.as_fd().try_clone_to_owned()?;
        let (joined, joins) = mpsc::channel();
        thread::Builder::new().name("lifeline".into()).spawn(move || {
            watch(node, &client, &joined);
            // Exit handlers could wait for a kernel that never ends.
            let _ = kill_process(getpid(), Signal::KILL);
        })?;
        Ok((assignment, joins))
    }

    pub(crate) fn receive(input: Socket) -> Result<(Self, Socket), LinkError> {
        let mut node = Channel::new(input, None);
        node.greet()?;
        let (orders, meeting, has_pulse): (Orders, Meeting, bool) = node.receive()?;
        let [client] = node.socket.receive_fds(Deadline::NEVER)?;
        let heart = has_pulse.then(|| node.socket.receive_fds(Deadline::NEVER)).transpose()?;
        let assignment = Self {
            driver: orders.driver,
            libraries: orders.libraries,
            timeout: orders.timeout,
            run_as: orders.run_as,
            images: orders.images,
            limits: orders.limits,
            peers: orders.peers,
            heart: heart.map(|[socket]| Heart::new(socket)),
            meeting,
            client: Socket::new(client),
        };
        Ok((assignment, node.socket))
    }

    /// Completes the handshake with the client.
    pub fn accept(self) -> Result<Link, LinkError> {
        let mut channel = Channel::new(self.client, Some(self.timeout));
        if let Some(identity) = &self.meeting.identity {
            // No TCP user timeout: it would also drop a stopped client whose window is full. If the
            // client's machine vanishes with data in flight, its lease ends and takes this worker.
            channel.socket.keep_alive(self.timeout)?;
            channel.start_tls(identity.acceptor()?.session()?)?;
        }
        if channel.receive::<Secret>()? != self.meeting.secret {
            return Err(LinkError::protocol("the hand-over secret is wrong"));
        }
        match channel.tls {
            Some(tls) => Ok(tcp::link(channel.socket, tls)),
            None => shm::offer(channel.socket, channel.deadline),
        }
    }
}

/// Returns when the worker has no reason left to live.
fn watch(mut node: Socket, client: &OwnedFd, joined: &mpsc::Sender<Assignment>) {
    loop {
        let mut ends = [PollFd::new(&node, PollFlags::IN), PollFd::new(client, PollFlags::RDHUP)];
        if wait_any(&mut ends, Deadline::NEVER).is_err() {
            return;
        }
        if !ends[1].revents().is_empty() {
            let _ = node.wait(PollFlags::IN, Deadline::after(Some(GRACE)));
            return;
        }
        let Ok((assignment, same)) = Assignment::receive(node) else { return };
        // A connection that the worker no longer takes is closed.
        let _ = joined.send(assignment);
        node = same;
    }
}

//! Nodes that are reserved for an outside scheduler.

use gpupool_pool::DeviceState::{Free, Leased, Reserved, Spare};
use gpupool_pool::{
    Cause, Code, Demand, LeaseRequest, LeaseState, Problem, Reservation, SettingsChange,
};

use super::assert_refused;
use crate::pool::rig::{GIB, Job, Rig, TIMEOUT, caller, share, whole};

const USER: &str = "cluster";

impl Rig {
    fn reserve(&mut self, node: &str, slice: Option<&str>) -> Result<(), Problem> {
        let new = gpupool_pool::NewToken { name: USER.into(), role: gpupool_pool::Role::User };
        self.pool.create_token(&new, USER.into())?;
        let reservation = Reservation { user: USER.into(), slice: slice.map(Into::into) };
        self.pool.reserve(node, Some(reservation))?;
        self.settle();
        Ok(())
    }

    fn offered(&self) -> Vec<String> {
        let devices = self.pool.reserved(&caller(USER)).devices.into_iter();
        devices.filter(|it| it.withdrawn.is_none()).map(|it| it.name).collect()
    }

    fn claim(&mut self, name: &str, devices: &[String]) -> Result<Job, Problem> {
        self.send(&caller(USER), request(name, devices))
    }
}

fn request(name: &str, devices: &[String]) -> LeaseRequest {
    LeaseRequest {
        holder: name.into(),
        name: Some(name.into()),
        demand: whole(devices.len().try_into().unwrap()),
        devices: devices.into(),
        wait_ms: u64::MAX,
        timeout_ms: None,
    }
}

#[test]
fn each_device_has_one_giver() {
    let mut rig = Rig::new(&[2]);
    let earlier = rig.ask("ada", share(8)).unwrap();
    rig.reserve("a", None).unwrap();
    assert!(rig.is_active(&earlier));
    assert_refused(rig.ask("ada", whole(1)), Code::Impossible, "2 reserved");
    assert_refused(rig.ask(USER, whole(1)), Code::Impossible, "2 reserved");
    assert_eq!((rig.offered().len(), rig.pool.reserved(&caller("ada")).devices.len()), (1, 0));
    rig.leave(&earlier);
    let names = rig.offered();
    assert_eq!((names.len(), rig.states()), (2, vec![Reserved; 2]));
    assert_refused(rig.send(&caller("ada"), request("x", &names)), Code::Impossible, "for ada");

    let first = rig.claim("first", &names[1..]).unwrap();
    assert_eq!((rig.states(), rig.offered()), (vec![Reserved, Leased], names.clone()));
    let second = rig.claim("second", &names[1..]).unwrap();
    rig.assert_waits(&second, "GPU 1 of node a: another lease");
    rig.leave(&first);
    assert!(rig.is_active(&second));

    rig.pool.reserve("a", None).unwrap();
    assert_eq!((rig.states(), rig.offered()), (vec![Free, Leased], vec![]));
    assert_refused(rig.claim("late", &names[..1]), Code::Impossible, "is reserved for");
}

#[test]
fn a_lease_of_named_devices_outlasts_silence_limits_and_crashes() {
    let mut rig = Rig::new(&[1, 1]);
    rig.reserve("b", None).unwrap();
    let (time, spares) = (Some(2000), Some(2));
    let change = SettingsChange { longest_ms: time, idle_ms: time, warning_ms: None, spares };
    rig.pool.change_settings(&change).unwrap();
    let names = rig.offered();
    let job = rig.claim("pod", &names).unwrap();
    rig.holders.clear();
    rig.crash();
    rig.pass(3 * TIMEOUT);
    assert_eq!(rig.states(), [Spare, Leased]);
    assert_eq!(rig.machines[1].held.values().next().unwrap().0.expires_in_ms, None);
    assert_eq!(rig.claim("pod", &names).unwrap().id, job.id);

    rig.machines[1].restart();
    rig.settle();
    rig.assert_ended(&job, Cause::NodeLost, "restarted");
    let again = rig.claim("pod", &names).unwrap();
    assert!(again.id != job.id && rig.is_active(&again));
    rig.crash();
    assert_eq!(rig.claim("pod", &names).unwrap().id, again.id);
}

#[test]
fn host_memory_is_not_given_again_while_a_forgotten_lease_may_have_it() {
    for is_reserved in [false, true] {
        let mut rig = Rig::new(&[2]);
        let demand = Demand { offload_bytes: 40 * GIB, ..whole(1) };
        rig.ask("ada", demand.clone()).unwrap();
        let taken = rig.states().iter().position(|state| *state == Leased).unwrap();
        rig.silent.push(0);
        rig.pass(2 * TIMEOUT);
        let job = if is_reserved {
            rig.reserve("a", None).unwrap();
            let name = rig.pool.reserved(&caller(USER)).devices.remove(1 - taken).name;
            rig.send(&caller(USER), LeaseRequest { demand, ..request("x", &[name]) }).unwrap()
        } else {
            rig.queue("bob", demand)
        };
        // The node is back, and slow to stop what it had.
        for _ in 0..4 {
            let beat = rig.pool.heartbeat(&caller("node"), "a", rig.machines[0].heartbeat(true));
            rig.save();
            rig.machines[0].obey(rig.pool.orders(&beat.unwrap()).unwrap());
        }
        assert_eq!(rig.view(&job).state, LeaseState::Waiting);
        rig.silent.clear();
        rig.settle();
        assert!(rig.is_active(&job));
    }
}

#[test]
fn slices_and_whole_gpus_come_in_the_order_named() {
    let mut rig = Rig::new(&[1, 2]);
    assert_refused(rig.reserve("a", Some("9g")), Code::Impossible, "the possible ones are 1g");
    rig.reserve("a", Some("3g")).unwrap();
    rig.reserve("b", None).unwrap();
    let names = rig.offered();
    assert!(names.len() == 4 && names[1].ends_with("-3g-40gb-1"), "{names:?}");
    let pick = |order: &[usize]| Vec::from_iter(order.iter().map(|&at| names[at].clone()));
    assert_refused(rig.claim("x", &pick(&[2, 0, 3])), Code::Malformed, "together");
    assert_refused(rig.claim("x", &pick(&[2, 2])), Code::Malformed, "twice");
    let demand = Demand { offload_bytes: 40 * GIB, ..whole(2) };
    let greedy = LeaseRequest { demand, ..request("x", &pick(&[0, 1])) };
    assert_refused(rig.send(&caller(USER), greedy), Code::Impossible, "would need 80 GiB");

    let job = rig.claim("all", &pick(&[3, 2, 0, 1])).unwrap();
    let parts = rig.view(&job).parts;
    assert_eq!(Vec::from_iter(parts.iter().map(|part| part.devices.len())), [2, 1, 1]);
    assert_eq!(parts[0].devices[0].uuid, rig.machines[1].inventory.gpus[1].uuid);
    assert_refused(rig.claim("all", &pick(&[2, 3, 0, 1])), Code::Conflict, "ask for the same");

    rig.reserve("a", Some("1g")).unwrap();
    assert_eq!(rig.offered(), pick(&[2, 3]));
    rig.leave(&job);
    assert_eq!(rig.offered().len(), 9);
}

#[test]
fn failed_and_drained_devices_are_withdrawn_and_a_stopped_node_stays_reserved() {
    let mut rig = Rig::new(&[2]);
    rig.reserve("a", None).unwrap();
    let names = rig.offered();
    rig.machines[0].devices[0].failure = Some("it fell off the bus".into());
    rig.settle();
    assert_eq!(rig.offered(), names[1..]);
    let job = rig.claim("pod", &names[..1]).unwrap();
    rig.assert_waits(&job, "it has failed: it fell off the bus");
    rig.pool.drain("a", true).unwrap();
    assert!(rig.offered().is_empty());
    rig.pool.drain("a", false).unwrap();

    let mut last = rig.machines[0].heartbeat(true);
    last.report.leaving = true;
    rig.pool.heartbeat(&caller("node"), "a", last).unwrap();
    rig.machines[0].restart();
    rig.machines[0].devices[0].failure = None;
    rig.settle();
    assert_eq!(rig.states(), [Leased, Reserved]);
}

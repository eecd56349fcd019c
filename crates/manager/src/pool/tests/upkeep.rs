//! Time limits, draining, failed devices and spares.

use gpupool_pool::DeviceState::{Drained, Failed, Free, Leased, Offline, Spare};
use gpupool_pool::{Cause, Code, HoldingState, NodeState, SettingsChange};

use super::assert_refused;
use crate::pool::rig::{Rig, TIMEOUT, caller, whole};

fn set(rig: &mut Rig, change: SettingsChange) {
    rig.pool.change_settings(&SettingsChange { warning_ms: Some(2000), ..change }).unwrap();
    rig.settle();
}

#[test]
fn the_longest_time_comes_with_a_warning_and_is_passed_to_the_node() {
    let mut rig = Rig::new(&[1]);
    set(&mut rig, SettingsChange { longest_ms: Some(8000), ..SettingsChange::default() });
    let job = rig.ask("ada", whole(1)).unwrap();
    rig.pass(5900);
    assert_eq!(rig.view(&job).warning, None);
    assert_eq!(rig.machines[0].held.values().next().unwrap().0.expires_in_ms, Some(3100));
    rig.pass(2000);
    assert!(rig.view(&job).warning.unwrap().message.contains("ended in 2 s"));
    rig.pass(100);
    rig.assert_ended(&job, Cause::Expired, "8 s");
}

#[test]
fn a_node_with_a_lease_hears_of_a_new_longest_time_at_once() {
    let mut rig = Rig::new(&[1]);
    rig.ask("ada", whole(1)).unwrap();
    let heartbeat = rig.machines[0].heartbeat(true);
    let beat = rig.pool.heartbeat(&caller("node"), &rig.machines[0].name, heartbeat).unwrap();
    set(&mut rig, SettingsChange { idle_ms: Some(8000), ..SettingsChange::default() });
    assert!(!rig.pool.has_news(&beat));
    set(&mut rig, SettingsChange { longest_ms: Some(8000), ..SettingsChange::default() });
    assert!(rig.pool.has_news(&beat));
}

#[test]
fn a_limit_that_is_set_late_still_warns_first_and_can_be_lifted() {
    let mut rig = Rig::new(&[1]);
    let job = rig.ask("ada", whole(1)).unwrap();
    rig.pass(9000);
    for longest in [4000, 0, 4000] {
        set(&mut rig, SettingsChange { longest_ms: Some(longest), ..SettingsChange::default() });
        rig.pass(2000);
        assert_eq!(rig.view(&job).warning.is_some(), longest > 0);
    }
    rig.pass(100);
    rig.assert_ended(&job, Cause::Expired, "4 s");
}

#[test]
fn a_lease_is_idle_only_if_it_is_on_all_of_its_nodes() {
    let mut rig = Rig::new(&[1, 1]);
    set(&mut rig, SettingsChange { idle_ms: Some(5000), ..SettingsChange::default() });
    let job = rig.ask("ada", whole(2)).unwrap();
    let pass_idle = |rig: &mut Rig, idle: [u64; 2], time| {
        for (machine, idle) in rig.machines.iter_mut().zip(idle) {
            if let (_, HoldingState::Ready { idle_ms, .. }) =
                machine.held.values_mut().next().unwrap()
            {
                *idle_ms = idle;
            }
        }
        rig.settle();
        rig.pass(time);
        rig.view(&job).warning.is_some()
    };
    assert!(!pass_idle(&mut rig, [9000, 0], 9000));
    assert!(pass_idle(&mut rig, [9000, 3000], 1000));
    assert!(!pass_idle(&mut rig, [9000, 0], 3000));
    assert!(pass_idle(&mut rig, [9000, 5000], 2000));
    rig.pass(100);
    rig.assert_ended(&job, Cause::Idle, "idle for 5 s");
}

#[test]
fn a_drained_node_keeps_its_leases_and_takes_no_more() {
    let mut rig = Rig::new(&[2]);
    let running = rig.ask("ada", whole(1)).unwrap();
    assert_eq!(rig.pool.drain("a", true).unwrap().state, NodeState::Draining);
    let next = rig.queue("bob", whole(1));
    assert!(rig.is_active(&running));
    rig.leave(&running);
    rig.crash();
    rig.settle();
    assert_eq!(rig.states(), [Drained; 2]);
    rig.pool.drain("a", false).unwrap();
    rig.settle();
    assert!(rig.is_active(&next));
    assert_refused(rig.pool.drain("z", true), Code::NotFound, "z");
}

#[test]
fn a_spare_takes_the_place_of_a_failed_device_or_node() {
    let mut rig = Rig::new(&[1, 2]);
    set(&mut rig, SettingsChange { spares: Some(1), ..SettingsChange::default() });
    assert_eq!(rig.states(), [Free, Free, Spare]);
    assert_refused(rig.ask("ada", whole(3)), Code::Impossible, "1 spare");
    let job = rig.ask("ada", whole(2)).unwrap();

    rig.machines[1].devices[0].failure = Some("it fell off the bus".into());
    rig.settle();
    rig.assert_ended(&job, Cause::DeviceFailed, "GPU 0 of node b failed: it fell off the bus");
    rig.ask("ada", whole(2)).unwrap();
    assert_eq!(rig.states(), [Leased, Failed, Leased]);

    rig.machines[1].devices[0].failure = None;
    rig.settle();
    assert_eq!(rig.states(), [Leased, Spare, Leased]);
    rig.silent = vec![0];
    rig.pass(TIMEOUT + 100);
    assert_eq!(rig.states(), [Offline, Free, Free]);
}

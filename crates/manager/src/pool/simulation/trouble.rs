//! The faults, and an admin's whims, that a run meets.

use gpupool_pool::{HoldingState, Reservation, SettingsChange};

use super::{GPUS, Message, Process, World, scheduler};
use crate::pool::rig::{self, caller};

impl World {
    pub(super) fn make_trouble(&mut self) {
        let later = self.now + self.random.u64(..15_000);
        if self.every(25_000)
            && let Some(dead) = self.manager.take()
        {
            self.count("manager crash");
            // The commit that was under way may have reached the disk.
            if dead.commit.is_some() && self.now >= self.full_until && self.random.bool() {
                rig::save(&mut self.records, dead.unsaved);
            }
            self.down_until = self.now + self.random.u64(..3000);
            // What was sent to it dies with its TLS sessions. Its own answers may still arrive.
            self.network.retain(|(_, it)| matches!(it, Message::Orders(..) | Message::Answer(..)));
        }
        if self.every(80_000) {
            self.full_until = later;
        }
        let index = self.random.usize(..GPUS.len());
        let (gpu, yes) = (self.random.usize(..GPUS[index]), self.random.u32(..4) == 0);
        let [crash, cut, fail, outside, give_up] =
            [50_000, 40_000, 10_000, 20_000, 30_000].map(|time| self.every(time));
        let host = &mut self.hosts[index];
        if crash {
            host.machine.restart();
            (host.down_until, host.owes_inventory) = (later, true);
        }
        host.cut_off_until = if cut { later + 5000 } else { host.cut_off_until };
        if fail {
            host.machine.devices[gpu].failure = yes.then(|| "it fell off the bus".into());
        }
        if outside {
            host.machine.devices[gpu].outside = yes.then(|| "process 1".into());
        }
        if let Some((_, state)) = host.machine.held.values_mut().next().filter(|_| give_up) {
            *state = HoldingState::Failed("no reason".into());
        }
        let (name, act) = (host.machine.name.clone(), self.random.u32(..7));
        if self.every(3500)
            && let Some(Process { pool, .. }) = &mut self.manager
        {
            let change = SettingsChange {
                longest_ms: Some(self.random.u64(..2) * 8000),
                spares: Some(yes.into()),
                ..SettingsChange::default()
            };
            let victim = self.random.choice(pool.leases.keys().copied());
            let _ = match (act, victim) {
                (0, _) => pool.drain(&name, yes).map(drop),
                (1, _) => pool.change_settings(&change).map(drop),
                (2, Some(lease)) => pool.release(&caller("admin"), lease),
                (3 | 4, _) => {
                    let slice =
                        [None, Some("1g"), Some("3g")][self.random.usize(..3)].map(Into::into);
                    let reservation = Reservation { user: scheduler::USER.into(), slice };
                    pool.reserve(&name, yes.then_some(reservation)).map(drop)
                }
                _ => pool.remove_node(&name),
            };
        }
    }
}

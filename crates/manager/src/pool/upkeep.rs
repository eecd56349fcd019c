//! What the pool does unasked: it ends leases that are abandoned or out of time, and keeps spares.

use std::collections::BTreeMap;

use gpupool_pool::{Cause, Id, LeaseState, Warning};

use super::leases::Lease;
use super::nodes::Node;
use super::{Millis, Pool, words};

/// How long nodes may take to get a lease ready.
const TIME_TO_START: Millis = 60_000;
/// A node ends a lease this much after the manager would, so that the user hears the manager's reason.
const EXPIRY_SLACK: Millis = 1000;

/// A warning that has been given.
#[derive(Clone, Copy, PartialEq)]
pub struct Notice {
    cause: Cause,
    limit: Millis,
    ends: Millis,
}

impl Pool {
    pub(super) fn expire_leases(&mut self) {
        let now = self.now;
        let is_silent = |lease: &Lease, heard: &Millis| {
            now - heard > lease.record.timeout && !lease.record.is_scheduled_outside()
        };
        let is_timed = self.settings.longest_ms > 0 || self.settings.idle_ms > 0;
        let concerns = |lease: &&Lease| {
            is_timed
                || lease.record.started.is_none()
                || lease.notices != [None; 2]
                || lease.heard.values().any(|heard| is_silent(lease, heard))
        };
        for id in Vec::from_iter(self.leases.values().filter(concerns).map(|it| it.record.id)) {
            let lease = &self.leases[&id];
            let timeout = lease.record.timeout;
            let silent = lease.heard.iter().filter(|(_, heard)| is_silent(lease, heard));
            for holder in Vec::from_iter(silent.map(|(holder, _)| holder.clone())) {
                let why = format!("its holder was silent for {}", words::span(timeout));
                self.drop_holder(id, &holder, Cause::Abandoned, why);
            }
            let Some(lease) = self.leases.get(&id) else { continue };
            match lease.record.state() {
                LeaseState::Waiting if self.has_waited_enough(lease) => {
                    let waited = words::span(now.saturating_sub(lease.record.requested));
                    let why = format!("it waited {waited} for {}", lease.reason);
                    self.end(id, Cause::NotGranted, why);
                }
                LeaseState::Starting if now - lease.placed > TIME_TO_START => {
                    let why = format!("its nodes were not ready in {}", words::span(TIME_TO_START));
                    self.interrupt(id, Cause::Other, why);
                }
                LeaseState::Active if !lease.record.is_scheduled_outside() => {
                    self.enforce_times(id)
                }
                _ => {}
            }
        }
    }

    /// However a limit comes to be passed, the user has this much notice.
    fn notice_of(&self, limit: Millis) -> Millis {
        self.settings.warning_ms.min(limit / 2)
    }

    fn age(&self, lease: &Lease) -> Millis {
        lease.record.started.map_or(0, |started| self.now.saturating_sub(started))
    }

    fn enforce_times(&mut self, id: Id) {
        let lease = &self.leases[&id];
        let idle = lease.record.stakes.iter().map(|stake| {
            let holding = self.nodes.get(&*stake.node).and_then(|it| it.holdings.get(&stake.order));
            holding.filter(|_| !lease.direct).map_or(0, |holding| holding.idle)
        });
        let age = self.age(lease);
        let clocks = [
            (Cause::Expired, self.settings.longest_ms, age),
            (Cause::Idle, self.settings.idle_ms, idle.fold(age, Millis::min)),
        ];
        let mut notices = lease.notices;
        for (notice, (cause, limit, elapsed)) in notices.iter_mut().zip(clocks) {
            let (left, due) = (limit.saturating_sub(elapsed), self.notice_of(limit));
            let given = notice.filter(|given| given.limit == limit);
            let fresh = Notice { cause, limit, ends: self.now + due };
            *notice = (limit > 0 && left <= due).then(|| given.unwrap_or(fresh));
            if notice.is_some_and(|notice| left == 0 && self.now >= notice.ends) {
                let why = match cause {
                    Cause::Idle => {
                        format!("it was idle for {}, the pool's limit", words::span(limit))
                    }
                    _ => format!("it reached the pool's longest time, {}", words::span(limit)),
                };
                return self.end(id, cause, why);
            }
        }
        if notices != lease.notices {
            self.leases.entry(id).and_modify(|lease| lease.notices = notices);
            self.announce(id);
        }
    }

    pub(super) fn warning(&self, lease: &Lease) -> Option<Warning> {
        let notice = lease.notices.iter().flatten().min_by_key(|notice| notice.ends)?;
        let [limit, left] = [notice.limit, self.notice_of(notice.limit)].map(words::span);
        let message = match notice.cause {
            Cause::Idle => {
                format!("the lease is idle, and will be ended in {left} unless it is used")
            }
            _ => format!("the lease will be ended in {left}: the pool's longest time is {limit}"),
        };
        Some(Warning { ends_at: notice.ends.div_ceil(1000), message })
    }

    /// How long a node may keep the lease if it hears no more.
    pub(super) fn hard_expiry(&self, lease: &Lease) -> Option<Millis> {
        let limit = self.longest(lease)?;
        let notice = lease.notices[0].filter(|notice| notice.limit == limit);
        let notice = notice.map_or(self.notice_of(limit), |it| it.ends.saturating_sub(self.now));
        Some(limit.saturating_sub(self.age(lease)).max(notice) + EXPIRY_SLACK)
    }

    pub(super) fn is_overdue(&self, id: Id) -> bool {
        let lease = self.leases.get(&id);
        lease.is_some_and(|it| self.longest(it).is_some_and(|limit| self.age(it) >= limit))
    }

    fn longest(&self, lease: &Lease) -> Option<Millis> {
        Some(self.settings.longest_ms).filter(|it| *it > 0 && !lease.record.is_scheduled_outside())
    }

    /// Holds back as many idle devices as the settings say, less one for each that is failed or lost.
    pub(super) fn hold_back_spares(&mut self) {
        let has_spare = |node: &Node| node.devices.iter().any(|device| device.spare);
        if self.settings.spares == 0 && !self.nodes.values().any(has_spare) {
            return;
        }
        // By model: how many there are, and how many of them are missing.
        let mut models = BTreeMap::<&str, (usize, usize)>::new();
        let mut candidates = Vec::new();
        for (name, node) in self.nodes.iter().filter(|(_, node)| node.record.reserved.is_none()) {
            let gpus = node.devices.iter().zip(&node.record.inventory.gpus);
            for (index, (device, gpu)) in gpus.enumerate() {
                let model = models.entry(&gpu.device.model).or_default();
                model.0 += 1;
                model.1 += usize::from(node.lost || device.report.failure.is_some());
                if node.is_sound(index) && !device.stray && node.room.holds(index).is_empty() {
                    candidates.push((device.spare, &gpu.device, name, index));
                }
            }
        }
        let missing = models.values().map(|model| model.1).sum();
        let wanted = (self.settings.spares as usize).saturating_sub(missing);
        // A spare stays one, and those of a model that is missing go into service first. New ones are
        // real GPUs of the commonest model, from the end, so that they break up few nodes.
        candidates.sort_by_key(|(spare, device, ..)| {
            let (count, missing) = models[device.model.as_str()];
            (*spare, missing == 0, !device.software, count)
        });
        let chosen = candidates.iter().rev().take(wanted);
        let mut chosen = Vec::from_iter(chosen.map(|(.., name, index)| ((*name).clone(), *index)));
        chosen.sort();
        for (name, node) in &mut self.nodes {
            let mut changed = false;
            for (index, device) in node.devices.iter_mut().enumerate() {
                let spare = chosen.binary_search_by(|it| (&it.0, it.1).cmp(&(name, index))).is_ok();
                if std::mem::replace(&mut device.spare, spare) != spare {
                    tracing::info!(
                        node = &**name,
                        index,
                        spare,
                        "changed whether a device is held back"
                    );
                    changed = true;
                }
            }
            if changed {
                node.refresh();
                self.schedule_due = true;
            }
        }
    }
}

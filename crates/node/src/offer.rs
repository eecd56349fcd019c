//! What a GPU can be leased as, given what is seen of it. Pure decisions.

use gpupool_placement::{self as placement, Instance, Profile, Status};
use gpupool_wire::control::{self, Device};

use crate::mig::Made;
use crate::nvml::Cost;
use crate::sight::{MigProfile, Sight, Slice};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    /// The GPU without the instances that the node has made.
    pub device: placement::Device,
    /// One for each of the device's instances.
    pub existing: Vec<Slice>,
    /// The profiles of both kinds, for users.
    pub profiles: Vec<control::Profile>,
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Condition {
    Ready,
    /// Its leases go on, but it gets no new one.
    Busy(String),
    Failed(String),
}

impl Condition {
    pub fn status(&self) -> Status {
        match self {
            Self::Ready => Status::Ready,
            Self::Busy(_) => Status::Busy,
            Self::Failed(_) => Status::Out,
        }
    }

    /// `stuck` is why the node's own instances could not be removed.
    pub fn of(sight: &Sight, stuck: Option<String>) -> Self {
        let in_slices = sight.slices.iter().flat_map(|slice| &slice.processes);
        let outsider = sight.processes.iter().chain(in_slices).next();
        let outsider =
            outsider.map(|process| format!("process {process}, outside gpupool, is using it"));
        match (&sight.fault, sight.trouble.clone().or(stuck).or(outsider)) {
            (Some(fault), _) => Self::Failed(fault.clone()),
            (None, Some(why)) => Self::Busy(why),
            (None, None) => Self::Ready,
        }
    }
}

/// What is known of a GPU's model.
pub(crate) struct Model<'a> {
    pub is_software: bool,
    pub versions: placement::Versions,
    /// Empty unless the node may make instances.
    pub profiles: &'a [MigProfile],
    pub cost: Option<Cost>,
    /// How many contexts a share has room for beside its quota.
    pub contexts: u32,
}

impl Offer {
    pub fn new(
        gpu: &Device,
        model: &Model,
        sight: &Sight,
        made: &Made,
        condition: Condition,
    ) -> Self {
        let is_ours = |site| made.instances.iter().any(|entry| entry.site == site);
        let (ours, theirs): (Vec<&_>, Vec<&_>) =
            sight.instances.iter().partition(|it| is_ours(it.site));
        let is_theirs = |slice: &&Slice| ours.iter().all(|it| it.id != slice.gpu_instance);
        let bare = |slice: &Slice| Slice { processes: Vec::new(), ..slice.clone() };
        let existing = Vec::from_iter(sight.slices.iter().filter(is_theirs).map(bare));
        let instance = |slice: &Slice| {
            let site = theirs.iter().find(|it| it.id == slice.gpu_instance).map(|it| it.site);
            // Only a node that may make instances is told, or needs to know, where they lie.
            let (start, size) = site.map_or((0, 0), |site| (site.start, site.size));
            Instance { profile: slice.profile.clone(), memory: slice.memory_bytes, start, size }
        };

        let (mut layouts, mut profiles) = (Vec::new(), Vec::new());
        let mut list = |name: &String, sms, memory_bytes| {
            let profile = control::Profile { name: name.clone(), sms, memory_bytes };
            if !profiles.contains(&profile) {
                profiles.push(profile);
            }
        };
        for MigProfile { layout, sms } in model.profiles.iter().filter(|_| sight.mig.is_some()) {
            let is_clear =
                |&start: &u32| theirs.iter().all(|it| !it.site.overlaps(start, layout.size));
            let starts = Vec::from_iter(layout.starts.iter().copied().filter(is_clear));
            if !starts.is_empty() {
                list(&layout.name, *sms, layout.memory);
                layouts.push(Profile { starts, ..layout.clone() });
            }
        }
        existing.iter().for_each(|slice| list(&slice.profile, slice.sms, slice.memory_bytes));

        let memory = model.cost.map_or(gpu.memory_bytes, |cost| cost.usable_bytes).max(1);
        let overhead = model.cost.map(|cost| cost.context_bytes * u64::from(model.contexts));
        let device = placement::Device {
            model: gpu.name.clone(),
            software: model.is_software,
            versions: model.versions,
            memory,
            // No share fits on a GPU until a context has been measured on one like it.
            share_overhead: overhead.unwrap_or(memory),
            whole: sight.mig != Some(true) || (made.mode && theirs.is_empty()),
            profiles: layouts,
            instances: existing.iter().map(instance).collect(),
        };
        Self { device, existing, profiles, condition }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::mig::Entry;
    use crate::sight::{GpuInstance, Site};

    pub const GIB: u64 = 1 << 30;

    fn profiles() -> Vec<MigProfile> {
        let profile = |id, name: &str, size: u32, starts: &[u32]| {
            let (memory, limit) = (u64::from(size) * 10 * GIB, starts.len().try_into().unwrap());
            let layout =
                Profile { id, name: name.into(), memory, size, starts: starts.into(), limit };
            MigProfile { layout, sms: 16 * size }
        };
        vec![
            profile(19, "1g.10gb", 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(9, "3g.40gb", 4, &[0, 4]),
            profile(0, "7g.80gb", 8, &[0]),
        ]
    }

    /// A GPU of 80 GiB whose MIG the node manages, and on which a share costs 1 GiB.
    pub fn offer(sight: &Sight, made: &Made) -> Offer {
        let gpu =
            Device { uuid: [1; 16], name: "H100".into(), memory_bytes: 81 * GIB, slice: None };
        let cost = Some(Cost { usable_bytes: 80 * GIB, context_bytes: GIB / 2, sms: 132 });
        let model = Model {
            is_software: false,
            versions: Default::default(),
            profiles: &profiles(),
            cost,
            contexts: 2,
        };
        Offer::new(&gpu, &model, sight, made, Condition::of(sight, None))
    }

    /// A GPU in MIG mode with a 1g slice at each of `starts`.
    pub fn sliced(starts: &[u32]) -> Sight {
        let instance =
            |&start| GpuInstance { id: 7 + start, site: Site { profile: 19, start, size: 1 } };
        let slice = |&start: &u32| Slice {
            uuid: [start.try_into().unwrap(); 16],
            gpu_instance: 7 + start,
            compute_instance: 0,
            name: "H100 MIG 1g.10gb".into(),
            profile: "1g.10gb".into(),
            memory_bytes: 10 * GIB,
            sms: 16,
            processes: Vec::new(),
        };
        let (instances, slices) =
            (starts.iter().map(instance).collect(), starts.iter().map(slice).collect());
        Sight { mig: Some(true), instances, slices, ..Sight::default() }
    }

    #[test]
    fn the_nodes_own_instances_do_not_change_the_offer() {
        let sight = sliced(&[6]);
        let entry = Entry { site: sight.instances[0].site, id: None, users: 1 };
        let before = offer(&Sight { mig: Some(false), ..Sight::default() }, &Made::default());
        assert_eq!(offer(&sight, &Made { mode: true, instances: vec![entry] }), before);
        assert!(before.device.whole && before.device.profiles.len() == 3);
    }

    #[test]
    fn someone_elses_instances_are_offered_and_built_around() {
        let mut sight = sliced(&[0, 1]);
        // A GPU instance with no compute instance is no device, but it is in the way.
        sight.slices.pop();
        let device = offer(&sight, &Made { mode: true, instances: Vec::new() }).device;
        assert!(!device.whole && device.instances.len() == 1);
        let starts = Vec::from_iter(device.profiles.iter().map(|it| (it.id, &it.starts[..])));
        assert_eq!(starts, [(19, &[2, 3, 4, 5, 6][..]), (9, &[4])]);
    }
}

//! A node's GPUs: what is seen and known of each, and the means to divide them.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use gpupool_wire::control::Device;
use parking_lot::Mutex;

use crate::ledger::{Claim, Take};
use crate::lookout::Lookout;
use crate::mig::{Mig, Turn};
use crate::mps::Mps;
use crate::nvml::Cost;
use crate::offer::{Condition, Model, Offer};
use crate::sight::{MigProfile, Sight};
use crate::{Error, Settings};

/// How many contexts a lease with a quota has room for beside it, on each device.
pub(crate) const CONTEXTS: u32 = 2;

/// Devices of one name and size have the same profiles and costs.
type Kind = (String, u64);

pub(crate) struct Gpus {
    pub lookout: Arc<Lookout>,
    pub mig: Mig,
    pub mps: Option<Mps>,
    pub manages_mig: bool,
    devices: Vec<Device>,
    is_software: bool,
    versions: gpupool_placement::Versions,
    is_private: bool,
    profiles: Mutex<HashMap<Kind, Vec<MigProfile>>>,
    costs: Mutex<HashMap<Kind, Cost>>,
}

fn kind(device: &Device) -> Kind {
    (device.name.clone(), device.memory_bytes)
}

/// The lists of the processes that are on a part of a GPU.
fn processes_of<'a>(sight: &'a mut Sight, take: &Take) -> impl Iterator<Item = &'a mut Vec<u32>> {
    let (instance, existing) = match take {
        Take::Make { site, .. } => (sight.instance_at(*site).map(|instance| instance.id), None),
        Take::Existing(slice) => (None, Some(slice.uuid)),
        Take::Whole | Take::Share { .. } => (None, None),
    };
    let slices = sight.slices.iter_mut();
    let slices =
        slices.filter(move |it| Some(it.gpu_instance) == instance || Some(it.uuid) == existing);
    slices.map(|slice| &mut slice.processes).chain([&mut sight.processes])
}

impl Gpus {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (inventory, policy) = (&settings.inventory, settings.policy());
        let (devices, is_software) = (inventory.devices.clone(), inventory.is_software());
        let lookout = Lookout::new(inventory);
        // A software device keeps its instances in a file, which outlasts a boot.
        let boot =
            fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().filter(|_| !is_software);
        let file = policy.map(|policy| policy.folder.join("mig.json"));
        let mig = Mig::open(&lookout, devices.len(), file, boot.unwrap_or_default().trim().into())?;
        let mps = policy
            .filter(|policy| policy.mps)
            .map(|policy| Mps::new(policy.folder.join("mps")))
            .transpose()?;
        if let Some(mps) = &mps {
            let (name, value) = mps.variable();
            lookout.roster.mark.get_or_init(|| [name.as_bytes(), b"=", value.as_bytes()].concat());
            // A daemon that cannot start is the operator's to hear of, not the first tenant's.
            mps.enter(&devices).map_err(Error::Refused)?;
            mps.leave();
        }
        Ok(Self {
            lookout,
            mig,
            mps,
            manages_mig: is_software || policy.is_some_and(|policy| policy.manage_mig),
            devices,
            is_software,
            versions: inventory.math.versions,
            is_private: policy.is_none(),
            profiles: Mutex::default(),
            costs: Mutex::default(),
        })
    }

    pub fn close(&self) {
        self.mps.iter().for_each(Mps::close);
    }

    /// `direct` are the claims of leases whose programs may load the driver themselves, and so are no outsiders.
    pub fn offer(&self, gpu: usize, direct: &[&Claim]) -> Offer {
        let (mut sight, made) = self.mig.view(gpu);
        for claim in direct.iter().filter(|claim| claim.gpu == gpu) {
            processes_of(&mut sight, &claim.take).for_each(Vec::clear);
        }
        let mut condition = Condition::of(&sight, self.mig.stuck(gpu));
        // Its user may share their own GPU with whatever they like, but would rather have a slice to themselves.
        if self.is_private {
            condition = Condition::Ready;
            let idle = Vec::from_iter(
                sight
                    .slices
                    .iter()
                    .filter(|it| it.processes.is_empty())
                    .map(|it| it.profile.clone()),
            );
            sight
                .slices
                .retain(|slice| slice.processes.is_empty() || !idle.contains(&slice.profile));
        }
        let profiles = self.known_profiles(gpu, &sight).unwrap_or_default();
        let (is_software, cost) = (self.is_software, self.known_cost(gpu));
        let model = Model {
            is_software,
            versions: self.versions,
            profiles: &profiles,
            cost,
            contexts: CONTEXTS,
        };
        Offer::new(&self.devices[gpu], &model, &sight, &made, condition)
    }

    /// Whether a process that is not the node's has a context on what is claimed.
    pub fn has_program(&self, claim: &Claim) -> bool {
        processes_of(&mut self.lookout.sight(claim.gpu), &claim.take).any(|list| !list.is_empty())
    }

    /// The profiles that the node can make on a GPU. `None` if it has yet to learn them.
    pub fn known_profiles(&self, gpu: usize, sight: &Sight) -> Option<Vec<MigProfile>> {
        if !self.manages_mig || sight.mig.is_none() {
            return Some(Vec::new());
        }
        let (mut known, kind) = (self.profiles.lock(), kind(&self.devices[gpu]));
        if !sight.profiles.is_empty() {
            known.insert(kind.clone(), sight.profiles.clone());
        }
        known.get(&kind).cloned()
    }

    pub fn learn_profiles(&self, gpu: usize, turn: &Turn) -> Result<(), String> {
        let profiles = turn.learn_profiles()?;
        if profiles.is_empty() {
            return Err("NVML names no MIG profile to this user; start the node as root".into());
        }
        self.profiles.lock().insert(kind(&self.devices[gpu]), profiles);
        Ok(())
    }

    pub fn known_cost(&self, gpu: usize) -> Option<Cost> {
        self.costs.lock().get(&kind(&self.devices[gpu])).copied()
    }

    /// Measures a context on a GPU or a slice, unless that has been done on one like it.
    pub fn cost(&self, device: &Device) -> Result<Cost, String> {
        if let Some(cost) = self.costs.lock().get(&kind(device)) {
            return Ok(*cost);
        }
        let measured = self.lookout.weigh(device);
        let cost = measured
            .map_err(|why| format!("cannot measure a context on {}: {why}", device.name))?;
        Ok(*self.costs.lock().entry(kind(device)).or_insert(cost))
    }
}

//! What a device is, whoever holds it.

use serde::{Deserialize, Serialize};

use crate::{Hold, Versions, WHOLE};

/// Profiles and instances past this many on one device are never leased. Devices have about ten.
pub(crate) const MOST_PROFILES: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Device {
    pub model: String,
    pub software: bool,
    /// Those of its node.
    #[serde(default)]
    pub versions: Versions,
    /// In bytes, like every `memory` in this crate.
    pub memory: u64,
    /// Memory that is set aside for each share, on top of its quota.
    pub share_overhead: u64,
    /// Whether it may be leased whole or in shares while it has no slice.
    pub whole: bool,
    /// The slices that may be created on it.
    pub profiles: Vec<Profile>,
    /// The slices that exist already and stay.
    pub instances: Vec<Instance>,
}

/// A kind of MIG slice, as NVML describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Profile {
    pub id: u32,
    /// Such as `1g.10gb`.
    pub name: String,
    pub memory: u64,
    /// How many of the device's slots it covers.
    pub size: u32,
    /// The slots at which it may start.
    pub starts: Vec<u32>,
    /// How many of it one device may have.
    pub limit: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Instance {
    /// The name of its profile.
    pub profile: String,
    pub memory: u64,
    pub start: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Status {
    #[default]
    Ready,
    /// Not to be leased now, but worth waiting for.
    Busy,
    /// Not part of what there is to lease.
    Out,
}

impl Device {
    /// A device without MIG.
    pub fn plain(model: impl Into<String>, memory: u64) -> Self {
        Self {
            model: model.into(),
            software: false,
            memory,
            share_overhead: 0,
            versions: Versions::default(),
            whole: true,
            profiles: Vec::new(),
            instances: Vec::new(),
        }
    }

    /// Refuses a description that no real device has. Nothing panics on one, but parts go unleased.
    pub fn validate(&self) -> Result<(), String> {
        if !(1..=1 << 50).contains(&self.memory) {
            return Err(format!("a device cannot have {} bytes of memory", self.memory));
        }
        if self.profiles.len().max(self.instances.len()) > MOST_PROFILES {
            return Err(format!("a device has at most {MOST_PROFILES} profiles and instances"));
        }
        let misplaced = |profile: &&Profile| {
            profile.starts.len() > u64::BITS as usize
                || profile.starts.iter().any(|&start| slots(start, profile.size).is_none())
        };
        match self.profiles.iter().find(misplaced) {
            Some(profile) => Err(format!("{:?} is placed outside slots 0 to 63", profile.name)),
            None => Ok(()),
        }
    }

    /// The profile, the memory and the first slot of a hold that is a slice.
    pub fn slice(&self, hold: Hold) -> Option<(&str, u64, u32)> {
        match hold {
            Hold::Whole | Hold::Share { .. } => None,
            Hold::Slice { profile, start } => {
                let profile = self.profiles.iter().find(|it| it.id == profile)?;
                Some((&profile.name, profile.memory, start))
            }
            Hold::Instance { index } => {
                self.instances.get(index).map(|it| (&*it.profile, it.memory, it.start))
            }
        }
    }

    /// Whether it can be leased whole or in shares.
    pub(crate) fn undivided(&self) -> bool {
        self.whole && self.instances.is_empty()
    }

    /// `memory` as thousandths of the device's.
    pub(crate) fn fraction(&self, memory: u64) -> u32 {
        let fraction = memory.saturating_mul(WHOLE.into()) / self.memory.max(1);
        u32::try_from(fraction).map_or(WHOLE, |fraction| fraction.min(WHOLE))
    }
}

/// A bit for each slot from `start` on, or `None` for slots that no device has.
pub(crate) fn slots(start: u32, size: u32) -> Option<u64> {
    (size > 0 && start.checked_add(size)? <= u64::BITS)
        .then(|| (u64::MAX >> (u64::BITS - size)) << start)
}

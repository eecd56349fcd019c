//! What is asked for, and what is given.

use serde::{Deserialize, Serialize};

use crate::{Device, Versions};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub count: u32,
    pub portion: Portion,
    /// Part of the model's name, in any case.
    pub model: Option<String>,
    /// The least memory of each device, as the program sees it.
    pub min_memory: u64,
    /// Only software devices, or only real ones.
    pub software: Option<bool>,
    /// The least versions of its node's software.
    #[serde(default)]
    pub needs: Versions,
    /// For each device, from its node. With no device, it is taken once.
    pub host: Host,
    /// Never spread over several nodes.
    pub one_node: bool,
}

/// What is wanted of each device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Portion {
    Whole,
    /// A profile's name, or what comes before its dot for the smallest such profile.
    Slice(String),
    /// Compute is in thousandths. Without a memory quota, the share gets that fraction of memory too.
    Share {
        memory: Option<u64>,
        compute: Option<u32>,
    },
}

/// What a node has besides devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    pub memory: u64,
    /// In thousandths of a core.
    pub cpu: u64,
}

/// What a lease has of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allotment {
    pub claims: Vec<Claim>,
    /// For all the claims together.
    pub host: Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// An index into the node's devices.
    pub device: usize,
    pub hold: Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hold {
    Whole,
    /// `memory` is the quota, without the device's overhead.
    Share {
        memory: u64,
        compute: Option<u32>,
    },
    /// A slice to create, by its profile's id.
    Slice {
        profile: u32,
        start: u32,
    },
    /// One of the device's `instances`.
    Instance {
        index: usize,
    },
}

impl Demand {
    pub fn new(count: u32, portion: Portion) -> Self {
        Self {
            count,
            portion,
            model: None,
            min_memory: 0,
            software: None,
            needs: Versions::default(),
            host: Host::default(),
            one_node: false,
        }
    }

    pub(crate) fn accepts(&self, device: &Device) -> bool {
        self.accepts_kind(device) && device.versions.lacks(self.needs).next().is_none()
    }

    /// Whether the device is of a kind that would do, whatever its node has installed.
    pub(crate) fn accepts_kind(&self, device: &Device) -> bool {
        let named = |model: &String| device.model.to_lowercase().contains(&model.to_lowercase());
        self.software.is_none_or(|software| software == device.software)
            && self.model.as_ref().is_none_or(named)
    }

    /// Whether both want the same of a device.
    pub(crate) fn same_shape(&self, other: &Self) -> bool {
        (&self.portion, &self.model, self.min_memory, self.software, self.needs)
            == (&other.portion, &other.model, other.min_memory, other.software, other.needs)
    }

    /// A program cannot see one device twice, but each slice is a device to it.
    pub(crate) fn stacks(&self) -> bool {
        matches!(self.portion, Portion::Slice(_))
    }
}

impl Host {
    /// What `devices` need together, if this is what each needs.
    pub(crate) fn times(self, devices: u32) -> Self {
        let times = u64::from(devices.max(1));
        Self { memory: self.memory.saturating_mul(times), cpu: self.cpu.saturating_mul(times) }
    }

    pub(crate) fn less(self, other: Self) -> Option<Self> {
        Some(Self {
            memory: self.memory.checked_sub(other.memory)?,
            cpu: self.cpu.checked_sub(other.cpu)?,
        })
    }

    /// How many times `each` can be taken from this.
    pub(crate) fn feeds(self, each: Self) -> u32 {
        let times = |have: u64, need| have.checked_div(need).unwrap_or(u64::MAX);
        let times = times(self.memory, each.memory).min(times(self.cpu, each.cpu));
        u32::try_from(times).unwrap_or(u32::MAX)
    }
}

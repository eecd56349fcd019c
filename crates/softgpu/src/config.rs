//! The file that says which software devices there are.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::model::{MODELS, Model};

pub const MAX_DEVICES: usize = 64;
pub const MAX_MEMORY: u64 = 1 << 40;
const MIN_MEMORY: u64 = 16 << 20;
const MIN_LINK: u64 = 1000;
const KEYS: &str = "version, devices, model, memory, seed, mig, host_mappings, host_link, peer_link, dirty, one_queue or check";
const MAX_FILE_BYTES: u64 = 1 << 16;
const VARIABLE: &str = "GPUPOOL_SOFT_CONFIG";

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    pub devices: usize,
    pub model: &'static Model,
    /// Bytes on each device.
    pub memory: u64,
    /// `None` where no other process shares the devices.
    folder: Option<PathBuf>,
    /// Whether the devices start in MIG mode.
    pub mig: bool,
    pub host_mappings: bool,
    /// Bytes per second between a device and the host, if crossing has a cost.
    pub host_link: Option<u64>,
    /// The same from one device to another.
    pub peer_link: Option<u64>,
    /// Whether new memory is full of junk.
    pub dirty: bool,
    /// Whether all the work of a context runs in the order of its submission.
    pub one_queue: bool,
    /// The seed of the order, if programs are checked.
    pub check: Option<u64>,
    seed: String,
}

impl Config {
    pub fn from_env() -> Result<Self, String> {
        let Some(path) =
            std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
        else {
            return Self::parse("version=1", host_memory());
        };
        let config = read(&path).and_then(|text| Self::parse(&text, host_memory()));
        let config = config.map_err(|cause| format!("{VARIABLE}={}: {cause}", path.display()))?;
        Ok(Self { folder: path.parent().map(Path::to_owned), ..config })
    }

    /// A file that the devices' users share.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.join(name))
    }

    pub fn parse(text: &str, host_memory: u64) -> Result<Self, String> {
        let (mut versioned, mut devices, mut model, mut memory, mut seed) =
            (false, 1, &MODELS[0], None, "0");
        let (mut mig, mut host_mappings, mut host_link, mut dirty) = (false, true, None, false);
        let (mut one_queue, mut peer_link, mut check) = (false, None, None);
        for line in
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            let wrong = |expected: &str| format!("`{line}`: expected {expected}");
            let (key, value) = line.split_once('=').ok_or_else(|| wrong("key=value"))?;
            let switch = |value| match value {
                "on" => Ok(true),
                "off" => Ok(false),
                _ => Err(wrong("on or off")),
            };
            let rate = |value: &str| {
                let rate = value.parse().ok().filter(|&rate| rate >= MIN_LINK);
                rate.ok_or_else(|| wrong(&format!("a number of bytes per second, from {MIN_LINK}")))
            };
            match (key.trim(), value.trim()) {
                ("version", "1") => versioned = true,
                ("version", _) => {
                    return Err(wrong("version 1, the only one that this library reads"));
                }
                ("devices", count) => {
                    let count =
                        count.parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count));
                    devices = count.ok_or_else(|| wrong(&format!("1 to {MAX_DEVICES} devices")))?;
                }
                ("model", key) => {
                    let keys = || MODELS.each_ref().map(|model| model.key).join(", ");
                    model = MODELS
                        .iter()
                        .find(|model| model.key == key)
                        .ok_or_else(|| wrong(&keys()))?;
                }
                ("memory", bytes) => {
                    let bytes = bytes
                        .parse()
                        .ok()
                        .filter(|bytes| (MIN_MEMORY..=MAX_MEMORY).contains(bytes));
                    memory =
                        Some(bytes.ok_or_else(|| wrong("a number of bytes from 16 MiB to 1 TiB"))?);
                }
                ("seed", hex)
                    if !hex.is_empty() && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
                {
                    seed = hex
                }
                ("seed", _) => return Err(wrong("hexadecimal digits")),
                ("mig", value) => mig = switch(value)?,
                ("host_mappings", value) => host_mappings = switch(value)?,
                ("dirty", value) => dirty = switch(value)?,
                ("one_queue", value) => one_queue = switch(value)?,
                ("check", seed) => check = Some(seed.parse().map_err(|_| wrong("a seed"))?),
                ("host_link", value) => host_link = Some(rate(value)?),
                ("peer_link", value) => peer_link = Some(rate(value)?),
                _ => return Err(wrong(KEYS)),
            }
        }
        if !versioned {
            return Err("the line `version=1` is missing".into());
        }
        if mig && model.profiles.is_empty() {
            return Err(format!("`mig=on`: the model {} has no MIG", model.key));
        }
        // Together the devices take half of the host, which leaves room for the programs that fill
        // them.
        let fitting = (host_memory / 2 / devices as u64 / MIN_MEMORY).max(1) * MIN_MEMORY;
        let memory = memory.unwrap_or(fitting.min(model.memory_mib << 20));
        let (folder, seed) = (None, seed.to_ascii_lowercase());
        Ok(Self {
            devices,
            model,
            memory,
            folder,
            mig,
            host_mappings,
            host_link,
            dirty,
            one_queue,
            peer_link,
            check,
            seed,
        })
    }

    pub fn uuid(&self, index: usize) -> [u8; 16] {
        let hash = blake3::hash(format!("{}/{index}", self.seed).as_bytes());
        std::array::from_fn(|byte| hash.as_bytes()[byte])
    }
}

/// The PCI bus that a device claims to be on, as device 0 of domain 0.
pub fn pci_bus(index: usize) -> u32 {
    u32::try_from(index + 1).unwrap_or(u32::MAX)
}

/// The bus in `[domain:]bus:device[.function]`; 0 if that is well formed and no software device can
/// be there.
pub fn parse_pci_bus(address: &str) -> Option<u32> {
    let (place, function) = address.split_once('.').unwrap_or((address, "0"));
    let numbers =
        place.split(':').chain([function]).map(|number| u32::from_str_radix(number, 16).ok());
    match numbers.collect::<Option<Vec<_>>>()?[..] {
        [0, bus, 0, 0] | [bus, 0, 0] => Some(bus),
        [_, _, _, _] | [_, _, _] => Some(0),
        _ => None,
    }
}

/// The host's memory, or its container's where that is less.
pub fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let limit =
        read(Path::new("/sys/fs/cgroup/memory.max")).ok().and_then(|text| text.trim().parse().ok());
    system.totalram.saturating_mul(system.mem_unit.into()).min(limit.unwrap_or(u64::MAX))
}

fn read(path: &Path) -> Result<String, String> {
    File::open(path).and_then(read_text).map_err(|error| error.to_string())
}

/// The rest of one of the devices' small text files.
pub fn read_text(file: impl Read) -> io::Result<String> {
    let mut text = String::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("the file is over {MAX_FILE_BYTES} bytes")));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, 16 << 30)
    }

    #[test]
    fn every_key_is_read() {
        let config =
            parse("# two\nversion=1\ndevices = 2\nmodel=h100\n\nmemory=67108864\nseed=AB12\n")
                .unwrap();
        assert_eq!((config.devices, config.model.sm(), config.memory), (2, 90, 64 << 20));
        assert_eq!(config.uuid(1), parse("version=1\nseed=ab12").unwrap().uuid(1));
        let set = parse("version=1\nmig=on\nhost_mappings=off\nhost_link=5000\ndirty=on").unwrap();
        assert_eq!(
            (set.mig, set.host_mappings, set.host_link, set.dirty),
            (true, false, Some(5000), true)
        );
        assert_ne!(config.uuid(1), config.uuid(0));
        assert_ne!(config.uuid(1), parse("version=1\nseed=ab13").unwrap().uuid(1));
    }

    #[test]
    fn the_default_memory_fits_the_host_and_the_model() {
        assert_eq!(parse("version=1\ndevices=4").unwrap().memory, 2 << 30);
        assert_eq!(Config::parse("version=1", 1 << 40).unwrap().memory, 80 << 30);
        assert_eq!(Config::parse("version=1\ndevices=64", 1 << 20).unwrap().memory, MIN_MEMORY);
    }

    #[test]
    fn a_wrong_line_is_quoted() {
        for line in [
            "version=2",
            "devices=0",
            "devices=65",
            "model=v100",
            "memory=8GiB",
            "memory=1",
            "seed=x",
            "dirty=1",
            "host_link=0",
            "host_link=1GB",
            "peer_link=999",
            "one_queue=1",
            "check=on",
            "a=1",
            "a",
        ] {
            assert!(
                parse(&format!("version=1\n{line}")).unwrap_err().contains(&format!("`{line}`")),
                "{line}"
            );
        }
        assert!(parse("devices=1").unwrap_err().contains("version=1"));
        assert!(parse("version=1\nmig=on\nmodel=sm120").unwrap_err().contains("has no MIG"));
    }

    #[test]
    fn pci_addresses_come_in_three_forms() {
        for address in ["0000:0A:00.0", "00000000:0a:00", "a:0.0"] {
            assert_eq!(parse_pci_bus(address), Some(10), "{address}");
        }
        assert_eq!(parse_pci_bus("0001:0A:00.0"), Some(0));
        assert_eq!(parse_pci_bus("nowhere"), None);
    }
}

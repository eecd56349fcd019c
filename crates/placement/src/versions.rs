//! The versions of the software that comes with a device, or the least that a demand needs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Each is 10,000 × major + 100 × minor + patch, or 0 for none. A need of 1 is for any version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Versions {
    /// The newest CUDA that the driver supports.
    pub cuda: u32,
    pub cublas: u32,
    pub cudnn: u32,
}

const TITLES: [&str; 3] = ["CUDA", "cuBLAS", "cuDNN"];

impl Versions {
    fn list(self) -> impl Iterator<Item = (&'static str, u32)> {
        TITLES.into_iter().zip([self.cuda, self.cublas, self.cudnn])
    }

    /// What is missing or too old, by its title.
    pub fn lacks(self, needs: Self) -> impl Iterator<Item = &'static str> {
        self.list().zip(needs.list()).filter(|(own, need)| own.1 < need.1).map(|(own, _)| own.0)
    }

    /// What the operator of a node with these versions can do about one thing that it [lacks](Self::lacks).
    pub fn remedy(self, title: &str) -> String {
        let package = match (title, self.cuda / 10_000) {
            ("CUDA", _) => return "upgrade the node's NVIDIA driver".into(),
            ("cuDNN", major) => format!("nvidia-cudnn-cu{major}"),
            (_, ..13) => "nvidia-cublas-cu12".into(),
            _ => "nvidia-cublas".into(),
        };
        format!(
            "run `pip install -U {package}` where the node's gpupool is installed, and restart the node"
        )
    }
}

/// Such as `CUDA 13.0, cuBLAS 13.1.2`.
impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |(title, version): (&str, u32)| match (
            version / 10_000,
            version / 100 % 100,
            version % 100,
        ) {
            (0, ..) => title.to_owned(),
            (major, minor, 0) => format!("{title} {major}.{minor}"),
            (major, minor, patch) => format!("{title} {major}.{minor}.{patch}"),
        };
        f.write_str(&Vec::from_iter(self.list().filter(|it| it.1 > 0).map(show)).join(", "))
    }
}

/// Reads needs, such as `cuda=12.9,cublas,cudnn=9.10`.
impl FromStr for Versions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut needs = [0; 3];
        for item in text.split(',') {
            let (name, least) = item.split_once('=').unwrap_or((item, "0"));
            let name = name.trim().trim_end_matches('>').trim_end();
            let index = TITLES.iter().position(|title| title.eq_ignore_ascii_case(name));
            let parts =
                least.trim().split('.').map(|part| part.parse::<u32>().ok().filter(|&it| it < 100));
            let parts = parts.collect::<Option<Vec<_>>>().filter(|parts| parts.len() <= 3);
            let (index, parts) = index.zip(parts).ok_or(
                "it must list cuda, cublas or cudnn, each with a least version or none, such as cublas,cudnn=9.10",
            )?;
            let version: u32 =
                parts.iter().zip([10_000, 100, 1]).map(|(part, unit)| part * unit).sum();
            needs[index] = version.max(needs[index]).max(1);
        }
        let [cuda, cublas, cudnn] = needs;
        Ok(Self { cuda, cublas, cudnn })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needs_are_read_as_people_type_them() {
        let needs: Versions = "CUDA>=12.9, cublas,cudnn=9.10.2".parse().unwrap();
        assert_eq!(needs, Versions { cuda: 120_900, cublas: 1, cudnn: 91_002 });
        assert_eq!(needs.to_string(), "CUDA 12.9, cuBLAS, cuDNN 9.10.2");
        for bad in ["", "cufft", "cuda=", "cuda=1.2.3.4", "cudnn=9.100", "cuda<13", "cublas,"] {
            assert!(bad.parse::<Versions>().is_err(), "{bad}");
        }
    }
}

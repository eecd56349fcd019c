//! `--add-rtt`, `--report` and `--record`: set up before the program starts, and written out when it has ended.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use gpupool_wire::control::Device;
use gpupool_wire::observation::tally::Tally;
use gpupool_wire::observation::{MAX_ADDED_RTT, Observation};
use gpupool_wire::telemetry::Usage;

use super::scratch::Scratch;
use super::{recording, report, wait_sites};
use crate::{Failure, quantity, voice};

#[derive(clap::Args)]
#[group(id = "observe")]
pub struct Options {
    /// Add this much to every round trip to the worker, such as 100us, to try a program at a distance
    #[arg(long, value_name = "DURATION", value_parser = added_rtt)]
    add_rtt: Option<Duration>,
    /// Write counts of launches, waits and round trips, and which calls and lines of Python waited, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write the calls and the devices' work as a Chrome trace, for Perfetto and `gpupool advise`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
}

pub fn added_rtt(text: &str) -> Result<Duration, String> {
    Some(quantity::duration(text)?)
        .filter(|rtt| *rtt <= MAX_ADDED_RTT)
        .ok_or_else(|| format!("it must be at most {MAX_ADDED_RTT:?}"))
}

impl Options {
    /// The first flag that was given, all of which need a worker.
    pub fn given(&self) -> Option<&'static str> {
        let flags = [
            ("--add-rtt", self.add_rtt.is_some()),
            ("--report", self.report.is_some()),
            ("--record", self.record.is_some()),
        ];
        flags.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }
}

/// A file to be written later. It is opened first, so that a wrong path does not cost a run, and is emptied only when
/// there is something to put in it.
struct Output(PathBuf, File);

impl Output {
    fn open(path: &Path) -> Result<Self, Failure> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self(
            path.into(),
            file.map_err(|error| format!("cannot write {}: {error}", path.display()))?,
        ))
    }

    fn fill(self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
        let Self(path, file) = self;
        let written = rewind(file).map(BufWriter::new).and_then(|mut out| {
            if path.extension().is_some_and(|extension| extension == "gz") {
                let mut packer = BufWriter::new(GzEncoder::new(&mut out, Compression::default()));
                write(&mut packer)?;
                packer.into_inner()?.finish()?;
            } else {
                write(&mut out)?;
            }
            out.flush()
        });
        Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
    }
}

/// Empties a file, unless it is where the program's own output went: then this goes after that.
fn rewind(file: File) -> io::Result<File> {
    let about = file.metadata()?;
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        let stream = stream.try_clone_to_owned().map(File::from);
        let is_same = |stream: &File| {
            stream.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (about.dev(), about.ino()))
        };
        if let Some(stream) = stream.ok().filter(is_same) {
            return Ok(stream);
        }
    }
    if about.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

pub struct Observer {
    pub observation: Observation,
    /// Kept for a report, and for a recording's peak of memory.
    tally: Option<&'static Tally>,
    report: Option<Output>,
    recording: Option<Output>,
    started: Instant,
}

impl Observer {
    pub fn start(options: &Options, scratch: &Scratch) -> Result<Self, Failure> {
        let mut observation = Observation {
            added_rtt: options.add_rtt.unwrap_or_default(),
            finds_lines: options.report.is_some(),
            ..Observation::default()
        };
        let report = options.report.as_deref().map(Output::open).transpose()?;
        let (mut tally, mut recording) = (None, None);
        if options.report.is_some() || options.record.is_some() {
            tally = Some(Tally::create(observation.tally.insert(scratch.path().join("tally")))?);
        }
        if let Some(path) = &options.record {
            recording = Some(Output::open(path)?);
            File::create_new(observation.journal.insert(scratch.path().join("journal")))?;
        }
        if let (Some(Output(first, _)), Some(Output(second, _))) = (&report, &recording)
            && first
                .canonicalize()
                .is_ok_and(|first| first.is_file() && second.canonicalize().ok() == Some(first))
        {
            return Err("--report and --record name the same file".into());
        }
        Ok(Self { observation, tally, report, recording, started: Instant::now() })
    }

    pub fn reports(&self) -> bool {
        self.report.is_some()
    }

    pub fn finish(
        self,
        route: &str,
        devices: &[Device],
        usage: &[Option<Usage>],
    ) -> Result<(), Failure> {
        let setting = report::Setting {
            route,
            devices,
            usage,
            added_rtt: self.observation.added_rtt,
            elapsed: self.started.elapsed(),
        };
        let reported = self.report.zip(self.tally).map_or(Ok(()), |(output, tally)| {
            let sites = wait_sites::rows(&tally.sites);
            wait_sites::table(&sites).inspect(|table| voice::say(table));
            output.fill(|out| writeln!(out, "{:#}", report::summarise(tally, &sites, &setting)))
        });
        let peak = self.tally.map_or(0, |tally| tally.device_bytes_peak.load(Ordering::Relaxed));
        let journal = self.recording.zip(self.observation.journal);
        journal
            .map_or(Ok(()), |(output, journal)| {
                output.fill(|out| recording::write(&journal, devices, peak, out))
            })
            .and(reported)
    }
}

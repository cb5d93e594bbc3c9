//! Where the provider and the emulator are, as files that other programs can load.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use rustix::fs::{MemfdFlags, memfd_create};

pub const PROVIDER: &str = "libferroce.so";
pub const EMULATOR: &str = "libferroce_preload.so";

/// One of our shared libraries.
pub enum Library {
    File(PathBuf),
    /// Its name and contents, inside this executable.
    Bundled(&'static str, &'static [u8]),
}

impl Library {
    /// Looks beside this executable, inside it, and where a package installs it.
    pub fn find(name: &'static str) -> Result<Self> {
        let executable = env::current_exe()?;
        let (beside, installed) =
            (executable.with_file_name(name), executable.with_file_name("../lib/ferroce").join(name));
        let file = |place: &Path| place.canonicalize().ok().map(Self::File);
        let bundled = ferroce_bundle::LIBRARIES.iter().find(|library| library.0 == name);
        let bundled = bundled.map(|library| Self::Bundled(name, library.1));
        file(&beside).or(bundled).or_else(|| file(&installed)).with_context(|| {
            format!(
                "found neither {} nor {}; `cargo build --release` builds it",
                beside.display(),
                installed.display()
            )
        })
    }

    pub fn contents(&self) -> Result<Vec<u8>> {
        match self {
            Self::File(path) => fs::read(path).with_context(|| format!("cannot read {}", path.display())),
            Self::Bundled(_, contents) => Ok(contents.to_vec()),
        }
    }

    /// A name for it that `LD_PRELOAD` can hold. One that leads through a descriptor of ours adds that to `held`.
    pub fn preloadable(self, held: &mut Vec<File>) -> Result<OsString> {
        let file = match self {
            // The variable has no way to quote a separator.
            Self::File(path) if !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) => {
                return Ok(path.into());
            }
            Self::File(path) => {
                File::open(&path).with_context(|| format!("cannot open {}", path.display()))?
            }
            Self::Bundled(name, contents) => match unpack(name, contents) {
                // A real file still serves the programs that a daemon starts after we have gone.
                Some(path) => return Self::File(path).preloadable(held),
                None => in_memory(name, contents).with_context(|| format!("cannot unpack {name}"))?,
            },
        };
        let alias = format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        held.push(file);
        Ok(alias.into())
    }
}

/// Keeps a library in the user's cache, unless this user has none that code can run from.
fn unpack(name: &str, contents: &[u8]) -> Option<PathBuf> {
    let cache = etcetera::choose_base_strategy().ok()?.cache_dir();
    // Under sudo the home may be another user's, whose files root must not load.
    let (nearest, status) = cache.ancestors().find_map(|place| Some((place, place.metadata().ok()?)))?;
    let forbids_code =
        rustix::fs::statvfs(nearest).ok()?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC);
    if status.uid() != rustix::process::geteuid().as_raw() || status.mode() & 0o002 != 0 || forbids_code {
        return None;
    }
    let directory = cache.join("ferroce").join(format!("libraries-{}", ferroce_bundle::FINGERPRINT));
    let path = directory.join(name);
    if !path.exists() {
        fs::create_dir_all(&directory).ok()?;
        write_library(&path, contents).ok()?;
    }
    Some(path)
}

fn in_memory(name: &str, contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(contents).map(|()| file)
}

/// Writes a file that no program ever finds half written.
pub fn write_library(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

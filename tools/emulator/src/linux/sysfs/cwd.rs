//! An emulated directory as the working directory.
//!
//! It has to pass to children and across `exec`, as a real one does. So the process enters a new, empty directory whose
//! name spells the emulated path, and removes that at once. Linux goes on showing the name in `/proc`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::Mode;

use crate::{Errno, Result};

const PREFIX: &str = "ferroce-cwd-";
/// No emulated name has this character.
const SEPARATOR: &str = " ";

/// Until this is set, relative paths need no look at `/proc`.
static EVER_EMULATED: AtomicBool = AtomicBool::new(false);

/// Notices an emulated working directory that the process has inherited.
pub fn detect() {
    EVER_EMULATED.store(rustix::process::getcwd(Vec::new()) == Err(Errno::NOENT), Relaxed);
}

/// The working directory, if it is an emulated one.
pub fn current() -> Option<PathBuf> {
    EVER_EMULATED.load(Relaxed).then_some(())?;
    let target = rustix::fs::readlink("/proc/thread-self/cwd", Vec::new()).ok()?;
    let name = str::from_utf8(target.as_bytes().rsplit(|&byte| byte == b'/').next()?).ok()?;
    let spelled = name.strip_prefix(PREFIX)?.strip_suffix(" (deleted)")?;
    Some(spelled[spelled.find(SEPARATOR)?..].replace(SEPARATOR, "/").into())
}

pub(super) fn enter(path: &Path) -> Result<()> {
    let spelled = String::from_utf8_lossy(path.as_os_str().as_bytes()).replace('/', SEPARATOR);
    let name = format!("{PREFIX}{:032x}{spelled}", crate::random()?);
    let places = [std::env::temp_dir(), "/dev/shm".into(), "/tmp".into()];
    let mut candidates =
        places.into_iter().filter(|place| place.is_absolute()).map(|place| place.join(&name));
    let Some(stand_in) = candidates.find(|stand_in| rustix::fs::mkdir(stand_in, Mode::RWXU).is_ok()) else {
        crate::report(format!(
            "cannot enter {}: none of $TMPDIR, /dev/shm and /tmp is writable",
            path.display()
        ));
        return Err(Errno::ACCESS);
    };
    EVER_EMULATED.store(true, Relaxed);
    let entered = rustix::process::chdir(&stand_in);
    rustix::fs::rmdir(&stand_in).and(entered)
}

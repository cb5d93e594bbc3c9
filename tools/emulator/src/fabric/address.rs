//! Where a fabric daemon listens.
//!
//! An abstract Unix socket reaches the processes of one network namespace, and a socket file those that share its
//! folder. A fabric has one of each, the file in `/tmp/ferroce-UID`, unless its user names a file.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, FlockOperation, Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::MAX_PROCESSES;
use crate::{Errno, Result, read_text, require};

/// The variable that gives a process the [`Address`] of its fabric.
pub const ADDRESS_VARIABLE: &str = "FERROCE_FABRIC";
/// The longest name of a fabric, in bytes.
pub const MAX_NAME: usize = 64;
/// The longest path of a socket file, in bytes.
pub const MAX_PATH: usize = 107;

const PREFIX: &str = "ferroce/";
const PRIVATE_PREFIX: &str = "ferroce/private/";

/// The name of a daemon's abstract socket, or the absolute path of its only socket.
#[derive(Clone, Debug)]
pub struct Address(pub String);

/// Our user's id outside our user namespace, which stays the same under `unshare --map-root-user`.
fn outer_user() -> u64 {
    let inner = u64::from(geteuid().as_raw());
    let translate = |line: &str| {
        let numbers = Vec::from_iter(line.split_whitespace().map_while(|number| number.parse::<u64>().ok()));
        let [first_inner, first_outer, count] = numbers[..] else { return None };
        inner.checked_sub(first_inner).filter(|&offset| offset < count).map(|offset| first_outer + offset)
    };
    read_text("/proc/self/uid_map").lines().find_map(translate).unwrap_or(inner)
}

fn new_socket(flags: SocketFlags) -> Result<OwnedFd> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)
}

fn connect_to(address: &SocketAddrUnix, flags: SocketFlags) -> Result<OwnedFd> {
    let socket = new_socket(flags)?;
    retry_on_intr(|| rustix::net::connect(&socket, address)).map(|()| socket)
}

fn listen_at(address: &SocketAddrUnix) -> Result<OwnedFd> {
    let socket = new_socket(SocketFlags::empty())?;
    // Linux gives a socket file the mode of its socket.
    let _ = rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR);
    rustix::net::bind(&socket, address)?;
    rustix::net::listen(&socket, MAX_PROCESSES as i32).map(|()| socket)
}

impl Address {
    /// The user's fabric of this name, or at this absolute path.
    pub fn named(name: &str) -> Self {
        Self(if name.starts_with('/') { name.into() } else { format!("{PREFIX}{}/{name}", outer_user()) })
    }

    /// A new address, for one command and its descendants.
    pub fn private() -> Result<Self> {
        Ok(Self(format!("{PRIVATE_PREFIX}{}/{:032x}", outer_user(), crate::random()?)))
    }

    pub(super) fn is_private(&self) -> bool {
        self.0.starts_with(PRIVATE_PREFIX)
    }

    fn chosen_file(&self) -> Option<&Path> {
        self.0.starts_with('/').then(|| Path::new(&self.0))
    }

    /// The socket file that goes with the abstract socket.
    fn default_file(&self) -> Option<PathBuf> {
        let (user, _) =
            self.0.strip_prefix(PRIVATE_PREFIX).or(self.0.strip_prefix(PREFIX))?.split_once('/')?;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.0);
        Some(format!("/tmp/ferroce-{}/{hash:016x}", user.parse::<u32>().ok()?).into())
    }

    /// Fails with EADDRINUSE if the fabric has a daemon.
    pub fn listen(&self) -> Result<Listener> {
        if let Some(file) = self.chosen_file() {
            return Ok(Listener::new(vec![listen_at_chosen_file(file)?]));
        }
        let mut sockets = vec![listen_at(&SocketAddrUnix::new_abstract_name(self.0.as_bytes())?)?];
        match self.default_file().map(|file| listen_at_default_file(&file)) {
            Some(Ok(socket)) => sockets.push(socket),
            Some(Err(Errno::ADDRINUSE)) => return Err(Errno::ADDRINUSE),
            // Without a folder of its own in /tmp, the fabric still serves this network namespace.
            _ => {}
        }
        Ok(Listener::new(sockets))
    }

    /// A connection to whatever listens here. Fails with ECONNREFUSED if nothing does.
    pub(super) fn open(&self) -> Result<OwnedFd> {
        let by_file = |file: &Path| {
            let socket = connect_to(&SocketAddrUnix::new(file)?, SocketFlags::empty());
            socket.map_err(|error| if error == Errno::NOENT { Errno::CONNREFUSED } else { error })
        };
        if let Some(file) = self.chosen_file() {
            return by_file(file);
        }
        match connect_to(&SocketAddrUnix::new_abstract_name(self.0.as_bytes())?, SocketFlags::empty()) {
            Err(Errno::CONNREFUSED) => {
                let file = self.default_file().filter(|file| open_own_folder(file).is_ok());
                by_file(&file.ok_or(Errno::CONNREFUSED)?)
            }
            outcome => outcome,
        }
    }
}

fn open_folder(file: &Path, flags: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(
        file.parent().ok_or(Errno::ISDIR)?,
        flags | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// The folder of a default socket file. Anyone can make one of that name, so it counts only if it is ours alone.
fn open_own_folder(file: &Path) -> Result<OwnedFd> {
    let folder = open_folder(file, OFlags::NOFOLLOW)?;
    let status = rustix::fs::fstat(&folder)?;
    require(status.st_uid == geteuid().as_raw() && status.st_mode & 0o077 == 0, Errno::ACCESS)
        .map(|()| folder)
}

/// Removes a socket file of ours whose daemon was killed. The folder must be locked, or a new daemon's could be taken
/// for such a one before it listens. Fails if the file is not our socket.
fn remove_if_stale(file: &Path) -> Result<()> {
    let Ok(status) = rustix::fs::lstat(file) else { return Ok(()) };
    require(FileType::from_raw_mode(status.st_mode) == FileType::Socket, Errno::NOTSOCK)?;
    require(status.st_uid == geteuid().as_raw(), Errno::ACCESS)?;
    match connect_to(&SocketAddrUnix::new(file)?, SocketFlags::NONBLOCK) {
        Err(Errno::CONNREFUSED) => rustix::fs::unlink(file),
        _ => Ok(()),
    }
}

fn listen_at_chosen_file(file: &Path) -> Result<OwnedFd> {
    // Another user of a shared folder may hold its lock, so we do not wait for it.
    let folder = open_folder(file, OFlags::empty())?;
    let is_busy =
        rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
    require(!is_busy, Errno::ADDRINUSE)?;
    remove_if_stale(file)?;
    listen_at(&SocketAddrUnix::new(file)?)
}

fn listen_at_default_file(file: &Path) -> Result<OwnedFd> {
    let _ = file.parent().map(|folder| rustix::fs::mkdir(folder, Mode::RWXU));
    let folder = open_own_folder(file)?;
    retry_on_intr(|| rustix::fs::flock(&folder, FlockOperation::LockExclusive))?;
    for entry in rustix::fs::Dir::read_from(&folder)?.flatten() {
        let _ =
            remove_if_stale(&file.with_file_name(std::ffi::OsStr::from_bytes(entry.file_name().to_bytes())));
    }
    listen_at(&SocketAddrUnix::new(file)?)
}

/// A socket's file, which is removed when this is dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = rustix::fs::unlink(&self.0);
    }
}

/// The sockets on which a daemon listens.
pub struct Listener {
    /// It is dropped first: while its socket still listens, nobody has replaced the file.
    pub file: Option<SocketFile>,
    /// One or two.
    pub sockets: Vec<OwnedFd>,
}

impl Listener {
    /// Takes charge of listening sockets, and of the file that one of them may have.
    pub fn new(sockets: Vec<OwnedFd>) -> Self {
        let file_of = |socket: &OwnedFd| {
            let address = SocketAddrUnix::try_from(rustix::net::getsockname(socket).ok()?).ok()?;
            Some(SocketFile(std::ffi::OsStr::from_bytes(address.path_bytes()?).into()))
        };
        Self { file: sockets.iter().find_map(file_of), sockets }
    }
}

//! The emulated parts of `/sys` and `/dev`. They are computed from the fabric at each look-up, so
//! they are always current and leave nothing on disk.

pub mod cwd;
mod pci;
mod resolve;
mod tree;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub use resolve::{Target, may_be_emulated, resolve};
use rustix::fs::{MemfdFlags, Mode, OFlags};
use tree::Node;
pub(super) use tree::{RDMA_CM_NUMBER, firmware_version, uverbs_name, uverbs_number};

use super::Kernel;
use super::descriptors::{self, File, Status};
use super::uverbs::UverbsFile;
use crate::fd::FdSet;
use crate::{Errno, Result, require};

/// An open attribute is a memfd, whose name is this and then the attribute's path.
const MEMFD_PREFIX: &str = "ferroce-sysfs:";

/// Descriptors that have been attributes. `fclose` closes them unseen, so they may be something else by now.
static ATTRIBUTES: FdSet = FdSet::new();

/// A name in a directory.
pub struct DirectoryEntry {
    /// The name.
    pub name: String,
    /// What `lstat` says of it.
    pub status: Status,
}

/// An open directory of an emulated tree.
pub struct Directory {
    path: PathBuf,
    /// Its entries, as they were at the opening.
    pub entries: Vec<DirectoryEntry>,
    /// How many entries `readdir` has given.
    pub position: AtomicUsize,
    status: Status,
}

impl Directory {
    /// `fchdir`.
    pub fn enter(&self) -> Result<()> {
        cwd::enter(&self.path)
    }
}

impl File for Directory {
    fn status(&self) -> Option<Status> {
        Some(self.status)
    }
}

/// A file, directory or link of an emulated tree, as it was when it was looked up.
pub struct Entry {
    kernel: &'static Kernel,
    path: PathBuf,
    node: Node,
}

fn status_of(path: &Path, node: &Node) -> Status {
    let (mode, device) = match *node {
        Node::Directory(_) => (libc::S_IFDIR | 0o555, 0),
        Node::Attribute(_) => (libc::S_IFREG | 0o444, 0),
        Node::Link(_) => (libc::S_IFLNK | 0o777, 0),
        Node::Uverbs(device) => (libc::S_IFCHR | 0o666, uverbs_number(device)),
        Node::RdmaCm => (libc::S_IFCHR | 0o666, RDMA_CM_NUMBER),
    };
    Status { mode, device, inode: BuildHasherDefault::<DefaultHasher>::new().hash_one(path) >> 1 }
}

impl Entry {
    /// Its absolute path, with no link on the way.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `stat`.
    pub fn status(&self) -> Status {
        status_of(&self.path, &self.node)
    }

    /// `readlink`.
    pub fn link_target(&self) -> Result<&str> {
        if let Node::Link(target) = &self.node { Ok(target) } else { Err(Errno::INVAL) }
    }

    /// `chdir`.
    pub fn enter(&self) -> Result<()> {
        require(matches!(self.node, Node::Directory(_)), Errno::NOTDIR)?;
        cwd::enter(&self.path)
    }

    /// `open`.
    pub fn open(self, flags: OFlags) -> Result<RawFd> {
        let (inherited, reading) =
            (flags & (OFlags::CLOEXEC | OFlags::NONBLOCK), !flags.intersects(OFlags::RWMODE));
        require(
            matches!(self.node, Node::Directory(_)) || !flags.contains(OFlags::DIRECTORY),
            Errno::NOTDIR,
        )?;
        match &self.node {
            Node::Directory(names) => {
                require(reading, Errno::ISDIR)?;
                let (entries, status) = (self.list(names)?, self.status());
                // It must be a real directory, and one in which a call that we do not see can do no harm.
                let real = rustix::fs::open(
                    "/proc/thread-self/fdinfo",
                    inherited | OFlags::DIRECTORY,
                    Mode::empty(),
                )?;
                let directory = Directory { path: self.path, entries, position: AtomicUsize::new(0), status };
                Ok(descriptors::install(real, Arc::new(directory)))
            }
            Node::Attribute(value) => {
                require(reading, Errno::ACCESS)?;
                let closing =
                    if flags.contains(OFlags::CLOEXEC) { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
                let file =
                    rustix::fs::memfd_create(format!("{MEMFD_PREFIX}{}", self.path.display()), closing)?;
                fill(file.as_fd(), value)?;
                let descriptor = file.into_raw_fd();
                ATTRIBUTES.insert(descriptor);
                Ok(descriptor)
            }
            Node::Link(_) => Err(Errno::LOOP),
            Node::RdmaCm => super::cm::ChannelFile::open(self.kernel, flags, self.status()),
            &Node::Uverbs(device) => {
                let real = rustix::fs::open("/dev/null", inherited | OFlags::RDWR, Mode::empty())?;
                Ok(descriptors::install(real, Arc::new(UverbsFile::open(self.kernel, device)?)))
            }
        }
    }

    fn list(&self, names: &[String]) -> Result<Vec<DirectoryEntry>> {
        let machine = self.kernel.lock()?;
        let dots = [(".", &*self.path), ("..", self.path.parent().unwrap_or(&self.path))]
            .map(|(name, path)| DirectoryEntry { name: name.into(), status: status_of(path, &self.node) });
        let children = names.iter().filter_map(|name| {
            let path = self.path.join(name);
            Some(DirectoryEntry {
                name: name.clone(),
                status: status_of(&path, &tree::find(machine.fabric(), &path)?),
            })
        });
        Ok(dots.into_iter().chain(children).collect())
    }
}

fn fill(file: BorrowedFd, value: &Result<String>) -> Result<()> {
    let line = value.clone()? + "\n";
    rustix::io::pwrite(file, line.as_bytes(), 0)?;
    rustix::fs::ftruncate(file, line.len() as u64)
}

/// Call this when a program goes back to the start of a file. If that is an attribute, it gets its present value, as
/// in sysfs. Monitors keep their counters open.
pub fn refresh(descriptor: RawFd) {
    if !ATTRIBUTES.contains(descriptor) {
        return;
    }
    let name =
        rustix::fs::readlink(format!("/proc/thread-self/fd/{descriptor}"), Vec::new()).unwrap_or_default();
    let path = name.to_str().ok().and_then(|name| {
        name.strip_prefix("/memfd:")?.strip_prefix(MEMFD_PREFIX)?.strip_suffix(" (deleted)")
    });
    let Some(path) = path else { return ATTRIBUTES.remove(descriptor) };
    if let Some(Ok(Target::Emulated(Entry { node: Node::Attribute(value), .. }))) =
        resolve(libc::AT_FDCWD, path.as_bytes(), false)
    {
        // SAFETY: the program is using the descriptor, so it is open.
        let _ = fill(unsafe { BorrowedFd::borrow_raw(descriptor) }, &value);
    }
}

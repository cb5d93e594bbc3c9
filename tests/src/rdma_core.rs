//! The releases of rdma-core that programs run on.

use std::io::Write;
use std::path::PathBuf;
use std::{env, fmt, io};

use crate::artefacts::cache;

const RELEASES: &str = include_str!("../rdma-core-releases");

/// A libibverbs with its own providers, librdmacm and example programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RdmaCore {
    /// The distribution's.
    System,
    /// A release from conda-forge, such as `"65.0"`. Debian 12's perftest needs 44 or later.
    Conda(&'static str),
}

impl RdmaCore {
    /// The system's release and every one from conda-forge, oldest first, that is installed.
    pub fn all() -> Vec<Self> {
        let releases = RELEASES.lines().map(Self::Conda);
        [Self::System].into_iter().chain(releases).filter(|release| release.is_installed()).collect()
    }

    /// The release whose providers are the reference, or the system's where that is not installed.
    pub fn oracle() -> Self {
        let newest = Self::Conda(RELEASES.lines().next_back().expect("a release"));
        if newest.is_installed() { newest } else { Self::System }
    }

    /// The directory that holds `bin` and `lib`; none for the system's.
    pub fn prefix(self) -> Option<PathBuf> {
        match self {
            Self::System => None,
            Self::Conda(release) => Some(cache().join(format!("rdma-core-{release}"))),
        }
    }

    /// Whether it is there. If not, that is said on standard error, and fails the test under `CI=true`.
    pub fn is_installed(self) -> bool {
        let installed = self.prefix().is_none_or(|prefix| prefix.join("lib/libibverbs.so.1").exists());
        if !installed {
            assert!(env::var("CI").as_deref() != Ok("true"), "{self} is not installed: run tools/test");
            // Written past the test runner's capture, which would hide it when the test passes.
            writeln!(io::stderr(), "left out: {self} is not installed").expect("standard error");
        }
        installed
    }
}

impl fmt::Display for RdmaCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::System => f.write_str("the system's rdma-core"),
            Self::Conda(release) => write!(f, "rdma-core {release}"),
        }
    }
}

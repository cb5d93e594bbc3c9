//! Explanations that the provider holds back, because libraries provoke those refusals on purpose. If the command
//! fails after all, one of them may be why.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};

/// The provider's `HELD_BACK_VARIABLE`.
const VARIABLE: &str = "FERROCE_HELD_BACK";
const MOST_SHOWN: usize = 6;
/// How the provider starts the later lines of a message.
const CONTINUED: &str = "ferroce:   ";

/// A file in memory that the command's processes open by name, so that they inherit no descriptor.
pub struct HeldBack(File);

impl HeldBack {
    pub fn collect_from(command: &mut Command) -> io::Result<Self> {
        let file = File::from(memfd_create("ferroce-held-back", MemfdFlags::CLOEXEC)?);
        let (inode, process) = (file.metadata()?.ino(), std::process::id());
        command.env(VARIABLE, format!("{inode}:/proc/{process}/fd/{}", file.as_raw_fd()));
        Ok(Self(file))
    }

    /// Prints the last few, each once.
    pub fn show(mut self) {
        let mut bytes = Vec::new();
        let _ = self.0.read_to_end(&mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        let mut shown = Vec::new();
        for message in lines.chunk_by(|_, next| next.starts_with(CONTINUED)).rev() {
            if shown.len() < MOST_SHOWN && !shown.contains(&message) {
                shown.insert(0, message);
            }
        }
        if !shown.is_empty() {
            eprintln!(
                "ferroce: the command failed. Earlier it met these refusals, which may be harmless probes:"
            );
            eprintln!("{}", shown.concat().join("\n"));
        }
    }
}

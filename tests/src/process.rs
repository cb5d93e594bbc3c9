//! A program under test: its deadline, its output, and what is asserted of it.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use tempfile::NamedTempFile;

use crate::Provider;

/// What ferroce logs, at level `info`, when it opens a device.
const SERVED: &str = ": driven by ferroce";
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A started program. Dropping it kills its process group.
pub struct Running {
    child: Child,
    command: String,
    provider: Provider,
    deadline: Instant,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub(crate) fn start(mut command: Command, provider: Provider, timeout: Duration) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let share = |file: &NamedTempFile| file.as_file().try_clone().expect("a descriptor");
        command.stdin(Stdio::null()).stdout(share(&stdout)).stderr(share(&stderr)).process_group(0);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let command = format!("{command:?}");
        Self { child, command, provider, deadline: Instant::now() + timeout, stdout, stderr }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to the program and its descendants.
    pub fn signal(&self, signal: i32) {
        // SAFETY: killpg has no preconditions, and the group is the one made for this child.
        unsafe { libc::killpg(self.child.id() as i32, signal) };
    }

    /// What it has done so far.
    pub fn outcome(&mut self) -> Outcome {
        let status = self.child.try_wait().expect("the child's status");
        let read = |file| String::from_utf8_lossy(&fs::read(file).expect("the output")).into_owned();
        Outcome {
            command: self.command.clone(),
            provider: self.provider,
            status,
            stdout: read(&self.stdout),
            stderr: read(&self.stderr),
        }
    }

    /// Whether it has exited.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the child's status").is_some()
    }

    /// Waits until `ready` holds or the program ends, and says whether it holds. Panics at the deadline.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&mut Self) -> bool) -> bool {
        let start = Instant::now();
        loop {
            let (asked, ended) = (Instant::now(), self.has_ended());
            if ready(self) {
                return true;
            } else if ended {
                return false;
            }
            assert!(Instant::now() < self.deadline, "timed out: {}", self.outcome());
            // Back off: in the virtual machine, frequent checks would take most of the one CPU from the program.
            let pause = (start.elapsed() / 8).max(asked.elapsed() * 2);
            thread::sleep(pause.clamp(POLL_INTERVAL, LONGEST_PAUSE));
        }
    }

    /// Waits until it has written `text` to either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        let printed = self.wait_until(|running| running.outcome().prints(text));
        assert!(printed, "ended without printing {text:?}: {}", self.outcome());
    }

    /// Waits for its end.
    pub fn wait(mut self) -> Outcome {
        self.wait_until(Self::has_ended);
        self.outcome()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.has_ended() {
            return;
        }
        // SIGTERM first, so that a fabric's files are removed.
        self.signal(libc::SIGTERM);
        let patience = Instant::now() + Duration::from_secs(2);
        while !self.has_ended() && Instant::now() < patience {
            thread::sleep(POLL_INTERVAL);
        }
        self.signal(libc::SIGKILL);
        self.child.wait().expect("the child's status");
    }
}

/// What a program did. Its `Display` has the command, status and output, for assertion messages.
#[derive(Clone, Debug)]
pub struct Outcome {
    command: String,
    provider: Provider,
    /// None while it runs.
    pub status: Option<ExitStatus>,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Outcome {
    /// Whether it exited with status 0.
    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// Whether either stream holds `text`.
    pub fn prints(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    /// Asserts status 0.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert!(self.succeeded(), "failed: {self}");
        self
    }

    /// Asserts that it exited by itself, with a status other than 0.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        let code = self.status.and_then(|status| status.code());
        assert!(matches!(code, Some(1..128 | 255)), "should have exited with an error: {self}");
        self
    }

    /// Asserts that the setup's provider, and not the other, opened the device.
    #[track_caller]
    pub fn assert_provider(&self) -> &Self {
        let by_ferroce = self.stderr.contains(SERVED);
        assert!(by_ferroce == (self.provider == Provider::Ferroce), "not {:?}: {self}", self.provider);
        self
    }

    /// Asserts success through the setup's provider.
    #[track_caller]
    pub fn assert_served(&self) -> &Self {
        self.assert_success().assert_provider()
    }

    /// Asserts that either stream holds `text`.
    #[track_caller]
    pub fn assert_prints(&self, text: &str) -> &Self {
        assert!(self.prints(text), "did not print {text:?}: {self}");
        self
    }

    /// Asserts that neither stream holds `text`.
    #[track_caller]
    pub fn assert_omits(&self, text: &str) -> &Self {
        assert!(!self.prints(text), "printed {text:?}: {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.map_or("still running".to_owned(), |status| status.to_string());
        write!(f, "{}\n{status}\n--- stdout\n{}--- stderr\n{}", self.command, self.stdout, self.stderr)
    }
}

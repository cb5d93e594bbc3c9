//! The emulator as users run it, against loopback TCP.

use crate::Args;
use crate::measure::progress;
use crate::report::Emulator;
use crate::workers::ferroce_run;
use anyhow::{Context, Result, bail, ensure};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

const STAGE: &str = "emulator";
const STEPS: usize = 11;
/// How many pairs of processes run at once in the last step.
const PAIRS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(60);

/// A started program, which is stopped if it is dropped early.
struct Program(Child, String);

impl Program {
    fn start(command: &mut Command) -> Result<Self> {
        let line = format!("{command:?}");
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {line}"))?, line))
    }

    /// Waits for `ready`, or until the program ends. Says whether it still runs.
    fn wait_until(&mut self, ready: impl Fn() -> bool) -> Result<bool> {
        let start = Instant::now();
        while !ready() {
            if let Some(status) = self.0.try_wait()? {
                ensure!(status.success(), "{} ended with {status}", self.1);
                return Ok(false);
            }
            ensure!(start.elapsed() < PATIENCE, "{} takes too long", self.1);
            thread::sleep(Duration::from_millis(20));
        }
        Ok(true)
    }

    fn output(mut self) -> Result<String> {
        self.wait_until(|| false)?;
        Ok(std::io::read_to_string(self.0.stdout.take().context("no pipe")?)?)
    }

    /// Starts a server on a free port, which `command` gets, and waits until it listens.
    fn serve(command: impl Fn(&str) -> Result<Command>) -> Result<(Self, String)> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut server = Self::start(&mut command(&port.to_string())?)?;
        // Connecting to find out would use up perftest's only `accept`. State 0A is "listening".
        let local = format!(":{port:04X} ");
        let listens = || {
            let mut tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
            tables.any(|table| table.lines().any(|line| line.contains(&local) && line.contains(" 0A ")))
        };
        ensure!(server.wait_until(listens)?, "{} never listened", server.1);
        Ok((server, port.to_string()))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(self.0.id() as i32, libc::SIGTERM) };
            let _ = self.0.wait();
        }
    }
}

/// One figure of qperf, in nanoseconds or bytes a second.
fn qperf(test: &str, size: &str) -> Result<f64> {
    let qperf = |port: &str| {
        let mut command = Command::new("qperf");
        command.args(["-lp", port]);
        command
    };
    let (_server, port) = Program::serve(|port| Ok(qperf(port))).context("qperf is needed")?;
    let output =
        Program::start(qperf(&port).args(["127.0.0.1", "-uu", "-t", "1", "-m", size, test]))?.output()?;
    let figure = output.split_once('=').and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    figure.with_context(|| format!("qperf printed no figure: {output}"))
}

/// The seconds that the system call takes by which the emulator moves a message to another process.
fn bare_copy(bytes: usize) -> Option<f64> {
    const CALLS: u32 = 1000;
    let mut buffer = vec![1u8; bytes];
    let whole = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: bytes };
    // SAFETY: the child only sleeps. It has the buffer at the same address, and keeps its id until it is reaped here.
    unsafe {
        let child = match libc::fork() {
            0 => libc::_exit(libc::sleep(PATIENCE.as_secs() as u32) as i32),
            child => Some(child).filter(|&child| child > 0)?,
        };
        let round = |_| {
            let start = Instant::now();
            let copied = (0..CALLS).all(|_| libc::process_vm_writev(child, &whole, 1, &whole, 1, 0) > 0);
            copied.then(|| (start.elapsed() / CALLS).as_secs_f64())
        };
        let fastest = (0..9).map_while(round).reduce(f64::min);
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
        fastest
    }
}

/// Takes the median of several runs, because single ones differ by 20%.
fn median(runs: usize, run: impl Fn() -> Result<f64>) -> Result<f64> {
    let mut figures = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    Ok(*figures.select_nth_unstable_by(runs / 2, f64::total_cmp).1)
}

struct Perftest<'a> {
    args: &'a Args,
    model: &'a str,
}

impl Perftest<'_> {
    fn command(&self, line: &str, port: &str) -> Result<Command> {
        let mut command = ferroce_run(self.args, Some(self.model))?;
        command.args(["--fabric", &format!("bench-{}", std::process::id()), "--"]);
        command.args(line.split_whitespace()).args(["-F", "-x", "3", "-p", port]);
        Ok(command)
    }

    fn server(&self, line: &str) -> Result<(Program, String)> {
        Program::serve(|port| self.command(line, port)).context("perftest is needed")
    }

    /// Runs pairs of a program at once, and gives a column of each client's row of figures.
    fn figures(&self, line: &str, pairs: usize, column: usize) -> Result<Vec<f64>> {
        let servers = (0..pairs).map(|_| self.server(line)).collect::<Result<Vec<_>>>()?;
        let client =
            |(_, port): &(Program, String)| Program::start(self.command(line, port)?.arg("127.0.0.1"));
        let figure = |client: Program| {
            let output = client.output()?;
            let row = |line: &str| {
                line.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>()
            };
            let found = output.lines().find_map(|line| row(line)?.get(column).copied());
            found.with_context(|| format!("`{line}` printed no figures: {output}"))
        };
        let figures =
            servers.iter().map(client).collect::<Result<Vec<_>>>()?.into_iter().map(figure).collect();
        servers.into_iter().try_for_each(|(server, _)| server.output().map(drop))?;
        figures
    }
}

/// The CPU time of a process and its descendants so far, in nanoseconds.
fn cpu_time(process: &str) -> Result<u64> {
    let mut total = 0;
    for task in fs::read_dir(format!("/proc/{process}/task"))? {
        let task = task?.path();
        total +=
            fs::read_to_string(task.join("schedstat"))?.split(' ').next().unwrap_or("").parse::<u64>()?;
        for child in fs::read_to_string(task.join("children"))?.split_whitespace() {
            total += cpu_time(child)?;
        }
    }
    Ok(total)
}

/// Runs perftest through ferroce on a model, and qperf beside it.
pub fn measure(args: &Args, model: &str) -> Result<Emulator> {
    const MEDIAN_US: usize = 4;
    const AVERAGE_GBITS: usize = 3;
    let (perftest, mut done) = (Perftest { args, model }, 0..);
    let mut step = || progress(STAGE, done.next().unwrap_or(0), STEPS);
    let (runs, messages) = if args.quick { (1, 200) } else { (5, 20_000) };
    let mut result = Emulator { model: model.into(), ..Default::default() };

    step();
    result.tcp_latency_us = median(runs, || qperf("tcp_lat", "2"))? / 1e3;
    step();
    result.tcp_gb_per_s = median(runs, || qperf("tcp_bw", "65536"))? / 1e9;
    result.floor_latency_us = bare_copy(2).map(|seconds| seconds * 1e6);
    result.floor_gb_per_s = bare_copy(65536).map(|seconds| 65536.0 / seconds / 1e9);
    for operation in ["send", "write", "read"] {
        step();
        let program = format!("ib_{operation}_lat");
        let line = format!("{program} -n {messages}");
        result.latency_us.push((program, median(runs, || Ok(perftest.figures(&line, 1, MEDIAN_US)?[0]))?));
        step();
        let program = format!("ib_{operation}_bw");
        let line = format!("{program} -s 65536 -n {messages} -N --report_gbits");
        result
            .gb_per_s
            .push((program, median(runs, || Ok(perftest.figures(&line, 1, AVERAGE_GBITS)?[0] / 8.0))?));
    }

    step();
    result.start_ms = f64::INFINITY;
    for _ in 0..9 {
        let start = Instant::now();
        let output = ferroce_run(args, Some(model))?.args(["--", "ibv_devinfo"]).output()?;
        if !output.status.success() {
            bail!("ibv_devinfo failed: {}", String::from_utf8_lossy(&output.stderr));
        }
        result.start_ms = result.start_ms.min(start.elapsed().as_secs_f64() * 1e3);
    }

    // A pingpong server has all of its queues when it starts to wait for its client.
    step();
    let idle = |port: &str| {
        let mut command = ferroce_run(args, Some(model))?;
        command.args(["--", "ibv_rc_pingpong", "-g", "3", "-p", port]);
        Ok(command)
    };
    let (server, _) = Program::serve(idle)?;
    thread::sleep(Duration::from_millis(200));
    let before = cpu_time(&server.0.id().to_string())?;
    thread::sleep(Duration::from_secs(1));
    result.idle_cpu_us_per_s = (cpu_time(&server.0.id().to_string())? - before) as f64 / 1e3;
    drop(server);

    step();
    let line = format!("ib_write_bw -s 65536 -n {} -N --report_gbits", messages / 2);
    result.concurrent_gb_per_s =
        perftest.figures(&line, PAIRS, AVERAGE_GBITS)?.iter().map(|gbits| gbits / 8.0).collect();
    step();
    Ok(result)
}

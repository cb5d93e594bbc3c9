//! The report, for people.

use std::fmt::{self, Display, Formatter};

use anstyle::{AnsiColor, Style};

use super::Report;
use super::findings::{Finding, Recommendation, Severity};
use super::survey::{Choice, Device, Node, Port};

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// A limit on locked memory, which `ulimit` sets in KiB.
pub fn size(bytes: u64) -> String {
    match bytes >> 10 {
        kibibytes @ 1.. if kibibytes.is_multiple_of(1024) => format!("{} MiB", kibibytes >> 10),
        kibibytes => format!("{kibibytes} KiB"),
    }
}

pub fn row(out: &mut Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    writeln!(out, "  {label:<20}{value}")
}

impl Display for Node {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let state = match &self.mode {
            Some(mode) if self.usable => format!("mode {mode}, {}", styled(GOOD, "usable")),
            Some(mode) => format!("mode {mode}, {}", styled(BAD, "not usable")),
            None => styled(BAD, "missing"),
        };
        write!(out, "{}, {state}", self.path.display())
    }
}

impl Display for Choice {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let name = self.name.as_ref().map_or(styled(BAD, "none"), |name| styled(GOOD, name));
        write!(out, "{name}: {}", self.why)
    }
}

impl Display for Port {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let state = styled(if self.is_active() { GOOD } else { BAD }, &self.state);
        let mtu = self.mtu.map_or("unknown".into(), |mtu| mtu.to_string());
        row(
            out,
            &format!("port {}", self.number),
            format_args!("{}, {state}, MTU {mtu}, {}", self.link_layer, self.rate),
        )?;
        for netdev in &self.netdevs {
            let mut text = format!("{}, MTU {}", netdev.name, netdev.mtu);
            if !netdev.slaves.is_empty() {
                text += &format!(", a bond of {}", netdev.slaves.join(", "));
                text += &netdev
                    .active_slave
                    .as_ref()
                    .map_or(String::new(), |slave| format!("; {slave} is active"));
            }
            row(out, "netdev", text)?;
        }
        row(out, "GIDs", format_args!("{} of {} entries in use", self.gids.len(), self.gid_table_length))?;
        let Some(width) = self.gids.iter().map(|gid| gid.address.to_string().len().max(7)).max() else {
            return Ok(());
        };
        writeln!(
            out,
            "    {}",
            styled(BOLD, format_args!("INDEX  {:width$}  VERSION     NETDEV", "ADDRESS"))
        )?;
        for gid in &self.gids {
            let (version, netdev) =
                (gid.version.as_deref().unwrap_or("unreadable"), gid.netdev.as_deref().unwrap_or("-"));
            let line = format!("{:>5}  {:width$}  {version:<10}  {netdev}", gid.index, gid.address);
            match Some(gid.index) == self.recommended_gid_index {
                true => writeln!(out, "    {}", styled(GOOD, line + "  <- best on this port"))?,
                false => writeln!(out, "    {line}")?,
            }
        }
        Ok(())
    }
}

impl Display for Device {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "\n{}", styled(BOLD, &self.name))?;
        for (label, value) in [("board", &self.board), ("firmware", &self.firmware)] {
            if !value.is_empty() {
                row(out, label, value)?;
            }
        }
        row(out, "provider", &self.provider)?;
        row(out, "under ferroce run", &self.provider_under_ferroce_run)?;
        row(out, "device node", self.node.as_ref().map_or(styled(BAD, "none"), Node::to_string))?;
        self.ports.iter().try_for_each(|port| port.fmt(out))
    }
}

impl Display for Recommendation {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { device, port, gid, .. } = self;
        let title = self.to.map_or("Recommended".into(), |to| format!("To reach {to}"));
        let (address, version) = (gid.address, gid.version.as_deref().unwrap_or_default());
        writeln!(
            out,
            "\n{}: {device} port {port}, GID index {} ({address}, {version})",
            styled(BOLD, title),
            gid.index
        )?;
        self.settings.iter().try_for_each(|setting| row(out, setting.program, &setting.text))
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let label = match self.severity {
            Severity::Error => styled(BAD, "error"),
            Severity::Warning => styled(DOUBTFUL, "warning"),
            Severity::Note => styled(BOLD, "note"),
        };
        writeln!(out, "\n{label}: {}", self.what)?;
        self.remedy.lines().try_for_each(|line| writeln!(out, "  {line}"))
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let survey = &self.survey;
        writeln!(
            out,
            "{}",
            styled(BOLD, if self.emulated { "This machine, with emulated devices" } else { "This machine" })
        )?;
        let library =
            survey.libibverbs.as_ref().map(|it| format!("rdma-core {}, {}", it.release, it.path.display()));
        row(out, "libibverbs", library.unwrap_or(styled(BAD, "not found")))?;
        let lifted = if survey.may_lock_any_amount { ", lifted by CAP_IPC_LOCK" } else { "" };
        let limit = survey.locked_memory_bytes.map(|bytes| size(bytes) + lifted);
        row(out, "locked memory", limit.unwrap_or("unlimited".into()))?;
        if !survey.devices.is_empty() {
            row(out, "rdma_cm", &survey.rdma_cm)?;
        }
        survey.devices.iter().try_for_each(|device| device.fmt(out))?;
        self.recommended.iter().try_for_each(|recommended| recommended.fmt(out))?;
        self.findings.iter().try_for_each(|finding| finding.fmt(out))?;
        let ferroce_serves =
            survey.devices.iter().any(|device| device.provider_under_ferroce_run.is_ferroce());
        let verdict = match (self.ok, ferroce_serves) {
            (true, true) => styled(GOOD, "RDMA can work."),
            (true, false) => styled(DOUBTFUL, "RDMA can work, but not through ferroce."),
            (false, _) => styled(BAD, "RDMA cannot work as it is."),
        };
        writeln!(out, "\n{verdict}")
    }
}

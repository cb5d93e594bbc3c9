//! The report, as text and as JSON.
//!
//! People attach it to public bugs. So it leaves out the names of devices and netdevs, which can hold a GUID or a MAC.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::cases::{CASES, Outcome};
use super::verdict::Verdict;
use crate::doctor::render::{BAD, BOLD, GOOD, row, styled};
use crate::doctor::survey::{Device, Port, Survey, attribute};

const APIS: [&str; 2] = ["ibv_post_send", "ibv_wr_*"];

#[derive(Serialize)]
struct Row {
    name: &'static str,
    /// The worse of `verdicts`.
    verdict: Verdict,
    /// `verdicts`, `stock` and `ferroce` have an entry for each of [`APIS`].
    verdicts: [Verdict; 2],
    stock: Vec<Outcome>,
    ferroce: Vec<Outcome>,
}

#[derive(Serialize)]
pub struct PortReport {
    device: u32,
    port: u8,
    board: String,
    firmware: String,
    stock_provider: Option<String>,
    link_layer: String,
    mtu: Option<u32>,
    gid_index: Option<u8>,
    /// The version and the address family of the GID at `gid_index`.
    gid_kind: Option<String>,
    left_out: Option<&'static str>,
    cases: Vec<Row>,
}

impl PortReport {
    pub fn new(number: u32, device: &Device, port: &Port, gid_index: Option<u8>) -> Self {
        let gid = port.gids.iter().find(|gid| Some(gid.index) == gid_index.map(u32::from));
        let gid_kind = gid.map(|gid| {
            let family = if gid.address.is_ipv4() { "IPv4" } else { "IPv6" };
            format!("{}, {family}", gid.version.as_deref().unwrap_or("unknown version"))
        });
        Self {
            device: number,
            port: port.number,
            board: device.board.clone(),
            firmware: device.firmware.clone(),
            stock_provider: device.provider.name.clone().filter(|_| !device.provider.is_ferroce()),
            link_layer: port.link_layer.clone(),
            mtu: port.mtu,
            gid_index,
            gid_kind,
            left_out: None,
            cases: Vec::new(),
        }
    }

    pub fn left_out(self, reason: &'static str) -> Self {
        Self { left_out: Some(reason), ..self }
    }

    pub fn with_outcomes(self, stock: &[Outcome], ferroce: &[Outcome]) -> Self {
        let rows = CASES.iter().zip(stock.chunks(APIS.len()).zip(ferroce.chunks(APIS.len())));
        let cases = rows.map(|(case, (stock, ferroce))| {
            let verdicts = Verdict::for_each_api(stock, ferroce);
            let verdict = verdicts[0].max(verdicts[1]);
            Row { name: case.name, verdict, verdicts, stock: stock.into(), ferroce: ferroce.into() }
        });
        Self { cases: cases.collect(), ..self }
    }
}

#[derive(Serialize)]
pub struct Report {
    /// Something was tested, and ferroce passed all of it.
    pub ok: bool,
    ferroce: &'static str,
    rdma_core: Option<String>,
    linux: String,
    architecture: &'static str,
    ports: Vec<PortReport>,
}

impl Report {
    pub fn new(survey: &Survey, ports: Vec<PortReport>) -> Self {
        let verdicts = || ports.iter().flat_map(|port| &port.cases).map(|row| row.verdict);
        // Only the numbers of the release are shown: its suffix is free text, and may name a host.
        let linux = attribute("/proc/sys/kernel/osrelease");
        Self {
            ok: verdicts().all(Verdict::is_good) && verdicts().any(|it| it != Verdict::Unsupported),
            ferroce: env!("CARGO_PKG_VERSION"),
            rdma_core: survey.libibverbs.as_ref().map(|library| library.release.clone()),
            linux: linux.chars().take_while(|letter| matches!(letter, '0'..='9' | '.')).collect(),
            architecture: std::env::consts::ARCH,
            ports,
        }
    }
}

impl Display for Row {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut line = format!("  {:<31}", self.name);
        for outcome in self.stock.iter().chain(&self.ferroce) {
            line += &match outcome {
                Outcome::Passed { .. } => styled(GOOD, "ok") + "       ",
                Outcome::Failed { .. } => styled(BAD, "FAILED") + "   ",
                Outcome::Unsupported => "-        ".into(),
                Outcome::NotRun => "not run  ".into(),
            };
        }
        line += &match self.verdicts.map(Verdict::remark) {
            [post, wr] if post == wr => post.into(),
            [post, ""] => format!("post: {post}"),
            ["", wr] => format!("wr: {wr}"),
            [post, wr] => format!("post: {post}; wr: {wr}"),
        };
        writeln!(out, "{}", line.trim_end())?;
        for (provider, outcomes) in [("stock", &self.stock), ("ferroce", &self.ferroce)] {
            for (api, outcome) in APIS.iter().zip(outcomes) {
                match outcome {
                    Outcome::Failed { fault } => writeln!(out, "      {provider}, {api}: {fault}")?,
                    Outcome::Passed { seen } if self.verdicts.contains(&Verdict::Differ) => {
                        writeln!(
                            out,
                            "      {provider}, {api}: {}",
                            Vec::from_iter(seen.clone()).join(", ")
                        )?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

impl Display for PortReport {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "\n{}", styled(BOLD, format_args!("Device {}, port {}", self.device, self.port)))?;
        let gid = self.gid_index.zip(self.gid_kind.as_ref()).map(|(index, kind)| format!("{index} ({kind})"));
        let link = self.mtu.map(|mtu| format!("{}, MTU {mtu}", self.link_layer));
        for (label, value) in [
            ("board", &*self.board),
            ("firmware", &self.firmware),
            ("stock provider", self.stock_provider.as_deref().unwrap_or("none, so nothing is compared")),
            ("link", link.as_ref().unwrap_or(&self.link_layer)),
            ("GID index", gid.as_deref().unwrap_or_default()),
            ("not tested", self.left_out.unwrap_or_default()),
        ] {
            if !value.is_empty() {
                row(out, label, value)?;
            }
        }
        if !self.cases.is_empty() {
            let heading =
                format!("{:33}stock             ferroce\n{:33}post     wr       post     wr", "", "");
            writeln!(out, "\n{}", styled(BOLD, heading))?;
        }
        self.cases.iter().try_for_each(|row| row.fmt(out))
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { ferroce, linux, architecture, .. } = self;
        let rdma_core = self.rdma_core.as_deref().unwrap_or("missing");
        writeln!(out, "ferroce {ferroce} selftest, rdma-core {rdma_core}, Linux {linux}, {architecture}")?;
        self.ports.iter().try_for_each(|port| port.fmt(out))?;
        let rows = || {
            self.ports.iter().flat_map(|port| &port.cases).filter(|row| row.verdict != Verdict::Unsupported)
        };
        let (passed, all) = (rows().filter(|row| row.verdict.is_good()).count(), rows().count());
        if all == 0 {
            return writeln!(out, "\n{} `ferroce doctor` says why.", styled(BAD, "Nothing was tested."));
        }
        writeln!(
            out,
            "\npost: ibv_post_send and ibv_poll_cq. wr: ibv_wr_* and ibv_start_poll. -: not supported."
        )?;
        writeln!(
            out,
            "{}",
            styled(if self.ok { GOOD } else { BAD }, format_args!("ferroce passed {passed} of {all} cases."))
        )?;
        if !self.ok {
            writeln!(out, "Please attach this report to a bug. It names no host and no address.")?;
        }
        Ok(())
    }
}

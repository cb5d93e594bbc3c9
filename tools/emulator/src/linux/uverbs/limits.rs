//! Holds each device to the numbers of objects that `ibv_query_device` advertises.

use super::Call;
use crate::fabric::State;
use crate::{Errno, Result, report};

/// A kind of object that has a limit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Limited {
    Pd,
    Mr,
    Mw,
    Cq,
    Srq,
}

/// How many objects of a kind a device has, in all processes.
fn count(fabric: &State, device: u8, kind: Limited) -> u32 {
    let count = match kind {
        Limited::Pd => fabric.pds.iter().filter(|(_, pd)| pd.device == device).count(),
        Limited::Cq => fabric.cqs.iter().filter(|(_, cq)| cq.device == device).count(),
        Limited::Srq => fabric.srqs.iter().filter(|(_, srq)| srq.device == device).count(),
        Limited::Mr | Limited::Mw => {
            let keys = fabric.keys.iter().filter(|(_, key)| fabric.pds[key.pd].device == device);
            keys.filter(|(_, key)| key.is_window() == (kind == Limited::Mw)).count()
        }
    };
    count as u32
}

impl Call<'_> {
    /// Fails, as the drivers do when the firmware or their bitmap has no number left, unless the device has room for
    /// another object of this kind.
    pub(super) fn reserve(&mut self, kind: Limited) -> Result<()> {
        let limits = self.model().attributes().base;
        let (name, limit) = match kind {
            Limited::Pd => ("max_pd", limits.max_pd),
            Limited::Mr => ("max_mr", limits.max_mr),
            // mlx4 has windows, and leaves `max_mw` 0.
            Limited::Mw if limits.max_mw == 0 => return Ok(()),
            Limited::Mw => ("max_mw", limits.max_mw),
            Limited::Cq => ("max_cq", limits.max_cq),
            Limited::Srq => ("max_srq", limits.max_srq),
        };
        // Nothing subtracts from the stored count, since a process can be killed at any point. It is made exact
        // when it reaches the limit.
        let (fabric, device) = (&mut *self.machine.fabric, self.device);
        let mut used = fabric.object_counts[usize::from(device)][kind as usize];
        if used >= limit {
            used = count(fabric, device, kind);
        }
        if used >= limit {
            report(format!("{}: the device is full: its {name} is {limit}", self.nic().name.as_str()));
            return Err(Errno::NOMEM);
        }
        fabric.object_counts[usize::from(device)][kind as usize] = used + 1;
        Ok(())
    }
}

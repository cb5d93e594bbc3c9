//! `struct verbs_context_ops`, in every release from 28 to 65.
//!
//! It has one pointer for each operation, sorted by name. So the list of names, with the releases that have each,
//! gives every release's layout.

use std::ops::RangeInclusive;

/// The newest release that we know.
const NEWEST: u8 = 65;

macro_rules! slots {
    (@releases) => { 0..=NEWEST };
    (@releases $since:literal) => { $since..=NEWEST };
    (@releases $since:literal $until:literal) => { $since..=$until };
    ($($name:ident $(($($release:literal),+))?)*) => {
        /// An operation that a provider can have.
        #[allow(non_camel_case_types, dead_code)]
        #[derive(Clone, Copy)]
        pub enum Slot { $($name,)* }

        const RELEASES: &[RangeInclusive<u8>] = &[$(slots!(@releases $($($release)+)?),)*];

        #[cfg(test)]
        const NAMES: &[&str] = &[$(stringify!($name),)*];
    };
}

// In brackets: the first release that has it, and the last.
slots! {
    advise_mr alloc_buf(64) alloc_dm alloc_dmah(59) alloc_mw alloc_null_mr alloc_parent_domain alloc_pd alloc_td
    async_event attach_counters_point_flow attach_mcast bind_mw close_xrcd cq_event create_ah create_comp_cntr(65)
    create_counters create_cq create_cq_ex create_flow create_flow_action_esp create_qp create_qp_ex
    create_rwq_ind_table create_srq create_srq_ex create_wq dealloc_dmah(59) dealloc_mw dealloc_pd dealloc_td
    dereg_mr destroy_ah destroy_comp_cntr(65) destroy_counters destroy_cq destroy_flow destroy_flow_action
    destroy_qp destroy_rwq_ind_table destroy_srq destroy_wq detach_mcast dm_export_dmabuf_fd(62) free_buf(64)
    free_context free_dm get_srq_num import_dm(35) import_mr(31) import_pd(31) inc_comp_cntr(65)
    inc_err_comp_cntr(65) modify_cq modify_flow_action_esp modify_qp modify_qp_rate_limit modify_srq modify_wq
    open_qp open_xrcd poll_cq post_recv post_send post_srq_ops post_srq_recv qp_attach_comp_cntr(65)
    query_comp_cntr_caps(65) query_device(0, 32) query_device_ex query_ece(31) query_port query_port_speed(62)
    query_qp query_qp_data_in_order(36) query_rt_values query_srq read_comp_cntr(65) read_counters
    read_err_comp_cntr(65) reg_dm_mr reg_dmabuf_mr(34) reg_mr reg_mr_ex(59) req_notify_cq rereg_mr resize_cq
    set_comp_cntr(65) set_ece(31) set_err_comp_cntr(65) unimport_dm(35) unimport_mr(31) unimport_pd(31)
}

/// Room for a release with more slots than any we know, so that probing it reads nothing out of bounds.
pub const ROOM: usize = 256;

/// A table of operations by [`Slot`]. A null slot keeps libibverbs' default, which is mostly EOPNOTSUPP.
pub struct Operations([*const (); RELEASES.len()]);

impl Operations {
    pub fn new() -> Self {
        Self([std::ptr::null(); _])
    }

    pub fn set(&mut self, slot: Slot, function: *const ()) {
        self.0[slot as usize] = function;
    }

    /// The table as `release` lays it out.
    pub fn for_release(&self, release: u8) -> [*const (); ROOM] {
        let present = self.0.iter().zip(RELEASES).filter(|(_, releases)| releases.contains(&release));
        let mut table = [std::ptr::null(); ROOM];
        present.enumerate().for_each(|(place, (function, _))| table[place] = *function);
        table
    }
}

impl Slot {
    /// The slot's index in the table of `release`, which must have it.
    pub fn index(self, release: u8) -> usize {
        RELEASES[..self as usize].iter().filter(|releases| releases.contains(&release)).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slots_are_where_each_release_has_them() {
        assert!(NAMES.is_sorted());
        for (release, count, free_context, post_send, reg_mr) in [
            (28, 67, 39, 52, 63),
            (31, 73, 39, 54, 66),
            (33, 72, 39, 54, 65),
            (34, 73, 39, 54, 66),
            (35, 75, 39, 55, 67),
            (36, 76, 39, 55, 68),
            (59, 79, 41, 57, 70),
            (62, 81, 42, 58, 72),
            (64, 83, 44, 60, 74),
            (65, 93, 46, 64, 82),
        ] {
            assert_eq!(
                RELEASES.iter().filter(|releases| releases.contains(&release)).count(),
                count,
                "{release}"
            );
            let places = [Slot::free_context, Slot::post_send, Slot::reg_mr].map(|slot| slot.index(release));
            assert_eq!(places, [free_context, post_send, reg_mr], "{release}");
        }
    }
}

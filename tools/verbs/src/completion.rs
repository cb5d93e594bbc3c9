//! Completion queues, through both polling APIs.

use crate::abi::*;
use crate::handle::{Handle, assert_same_device, check, field, readable, supported};
use crate::{Context, Pd, library};
use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long [`Cq::wait`] waits: enough for a loaded machine or an emulated processor.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A completion queue.
pub type Cq = Handle<ibv_cq>;
/// A completion channel.
pub type Channel = Handle<ibv_comp_channel>;

/// A completion queue that also has `ibv_start_poll`. It dereferences to a [`Cq`].
#[derive(Clone, Debug)]
pub struct CqEx {
    cq: Cq,
    fields: u32,
}

impl std::ops::Deref for CqEx {
    type Target = Cq;

    #[inline(always)]
    fn deref(&self) -> &Cq {
        &self.cq
    }
}

/// What `ibv_create_cq_ex` takes.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct CqSpec {
    pub entries: u32,
    pub channel: Option<Channel>,
    /// `IBV_WC_EX_WITH_*`.
    pub fields: u32,
    /// `IBV_CREATE_CQ_ATTR_*`.
    pub flags: u32,
    pub parent_domain: Option<Pd>,
}

impl Context {
    /// `ibv_create_comp_channel`.
    pub fn create_channel(&self) -> io::Result<Channel> {
        let verbs = library()?;
        // SAFETY: a constructor and its destructor.
        unsafe {
            let raw = (verbs.ibv_create_comp_channel)(self.raw());
            Handle::adopt(raw, verbs.ibv_destroy_comp_channel, || vec![self.keep()])
        }
    }

    /// `ibv_create_cq`.
    pub fn create_cq(&self, entries: i32, channel: Option<&Channel>) -> io::Result<Cq> {
        let (verbs, events) = (library()?, channel.map_or(null_mut(), Handle::raw));
        let parents = || channel.map(Handle::keep).into_iter().chain([self.keep()]).collect();
        // SAFETY: a constructor and its destructor.
        unsafe {
            let raw = (verbs.ibv_create_cq)(self.raw(), entries, null_mut(), events, 0);
            Handle::adopt(raw, verbs.ibv_destroy_cq, parents)
        }
    }

    /// `ibv_create_cq_ex`, for a CQ that has a lock.
    pub fn create_cq_ex(&self, spec: &CqSpec) -> io::Result<CqEx> {
        assert!(spec.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0, "use create_cq_ex_unchecked");
        // SAFETY: the CQ has a lock, unless its domain has a thread domain, whose maker vouched for that.
        unsafe { self.create_cq_ex_unchecked(spec) }
    }

    /// `ibv_create_cq_ex`, with any flags.
    ///
    /// # Safety
    /// With `IBV_CREATE_CQ_ATTR_SINGLE_THREADED`, one thread at a time uses the CQ and its QPs.
    pub unsafe fn create_cq_ex_unchecked(&self, spec: &CqSpec) -> io::Result<CqEx> {
        if let Some(domain) = &spec.parent_domain {
            // SAFETY: handles keep their contexts open.
            unsafe { assert_same_device(self.raw(), field!(domain, context)) };
        }
        let (create, destroy) = (supported(self.extended().create_cq_ex)?, library()?.ibv_destroy_cq);
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: spec.entries,
            channel: spec.channel.as_ref().map_or(null_mut(), Handle::raw),
            wc_flags: spec.fields.into(),
            comp_mask: u32::from(spec.flags != 0) * IBV_CQ_INIT_ATTR_MASK_FLAGS
                + u32::from(spec.parent_domain.is_some()) * IBV_CQ_INIT_ATTR_MASK_PD,
            flags: spec.flags,
            parent_domain: spec.parent_domain.as_ref().map_or(null_mut(), Handle::raw),
            ..Default::default()
        };
        let parents = || vec![std::sync::Arc::new(spec.clone()), self.keep()];
        // SAFETY: a constructor and its destructor. An `ibv_cq_ex` starts with an `ibv_cq`.
        let cq = unsafe { Handle::adopt(create(self.raw(), &mut attributes).cast(), destroy, parents)? };
        Ok(CqEx { cq, fields: spec.fields })
    }
}

impl Channel {
    /// Takes and acknowledges the next event, if one comes in time. The result is its CQ's `raw()`.
    pub fn event(&self, patience: Duration) -> io::Result<Option<*mut ibv_cq>> {
        if !readable(field!(self, fd), patience)? {
            return Ok(None);
        }
        let (verbs, mut cq) = (library()?, null_mut());
        // SAFETY: a live channel and writable results. A CQ outlives its unacknowledged events.
        unsafe {
            check((verbs.ibv_get_cq_event)(self.raw(), &mut cq, &mut null_mut()))?;
            (verbs.ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(cq))
    }
}

impl Cq {
    /// How many entries it holds.
    pub fn capacity(&self) -> i32 {
        // SAFETY: a live queue. The load is atomic because another thread may be resizing it.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.raw()).cqe) }.load(Relaxed)
    }

    /// `ibv_poll_cq`. An error holds the provider's negative result.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [ibv_wc]) -> Result<usize, PollError> {
        // SAFETY: libibverbs fills in every operation, and the slice is writable.
        let count = unsafe {
            let poll = (*field!(self, context)).ops.poll_cq.unwrap_unchecked();
            poll(self.raw(), completions.len() as i32, completions.as_mut_ptr())
        };
        if count < 0 { Err(PollError(count)) } else { Ok(count as usize) }
    }

    /// Polls until `count` completions have come, whatever their status, for at most [`PATIENCE`].
    pub fn wait(&self, count: usize) -> io::Result<Vec<ibv_wc>> {
        wait_with(count, |room| self.poll(room))
    }

    /// `ibv_req_notify_cq`.
    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: libibverbs fills in every operation.
        check(unsafe {
            (*field!(self, context)).ops.req_notify_cq.unwrap_unchecked()(self.raw(), solicited_only.into())
        })
    }

    /// `ibv_resize_cq`.
    pub fn resize(&self, entries: i32) -> io::Result<()> {
        // SAFETY: a live queue.
        check(unsafe { (library()?.ibv_resize_cq)(self.raw(), entries) })
    }
}

fn wait_with(
    count: usize,
    mut poll: impl FnMut(&mut [ibv_wc]) -> Result<usize, PollError>,
) -> io::Result<Vec<ibv_wc>> {
    let (mut completions, mut found, start) = (vec![ibv_wc::default(); count], 0, Instant::now());
    loop {
        found += poll(&mut completions[found..])?;
        if found == count {
            return Ok(completions);
        } else if start.elapsed() > PATIENCE {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                format!("{found} of {count} completions came"),
            ));
        }
        std::thread::yield_now();
    }
}

/// What a failed polling call returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PollError(pub i32);

impl std::fmt::Display for PollError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "polling failed with {}", self.0)
    }
}

impl std::error::Error for PollError {}

impl From<PollError> for io::Error {
    fn from(error: PollError) -> Self {
        io::Error::other(error)
    }
}

/// `ibv_wc_status_str`.
pub fn status_text(status: ibv_wc_status) -> String {
    // SAFETY: the result is always a static C string.
    library().map_or(status.to_string(), |verbs| unsafe {
        CStr::from_ptr((verbs.ibv_wc_status_str)(status)).to_string_lossy().into_owned()
    })
}

/// A completion's immediate data as it is on the wire, or its invalidated key.
pub fn immediate(completion: &ibv_wc) -> u32 {
    // SAFETY: both members are plain words.
    unsafe { completion.__bindgen_anon_1.imm_data }
}

impl CqEx {
    /// Treats a queue as an extended one that has these `IBV_WC_EX_WITH_*` fields.
    ///
    /// # Safety
    /// `cq` is the start of an `ibv_cq_ex`.
    pub unsafe fn assume(cq: Cq, fields: u32) -> Self {
        Self { cq, fields }
    }

    /// `ibv_start_poll`. The result is `None` if the queue is empty.
    #[inline(always)]
    pub fn start_poll(&self) -> Result<Option<Poll<'_>>, PollError> {
        let cq = self.raw().cast::<ibv_cq_ex>();
        // SAFETY: every extended queue has this operation.
        let found = present(unsafe { (*cq).start_poll.unwrap_unchecked()(cq, &mut Default::default()) })?;
        Ok(found.then(|| Poll { cq, queue: PhantomData }))
    }

    /// As [`Cq::poll`], but through `ibv_start_poll`. Only the queue's own fields are filled in.
    pub fn poll_ex(&self, completions: &mut [ibv_wc]) -> Result<usize, PollError> {
        let Some((first, rest)) = completions.split_first_mut() else { return Ok(0) };
        let Some(mut poll) = self.start_poll()? else { return Ok(0) };
        *first = poll.gather(self.fields);
        for (index, completion) in rest.iter_mut().enumerate() {
            if !poll.advance()? {
                return Ok(index + 1);
            }
            *completion = poll.gather(self.fields);
        }
        Ok(completions.len())
    }

    /// As [`Cq::wait`], but through `ibv_start_poll`.
    pub fn wait_ex(&self, count: usize) -> io::Result<Vec<ibv_wc>> {
        wait_with(count, |room| self.poll_ex(room))
    }
}

#[inline(always)]
fn present(result: i32) -> Result<bool, PollError> {
    match result {
        0 => Ok(true),
        libc::ENOENT => Ok(false),
        other => Err(PollError(other)),
    }
}

/// A batch of completions. Dropping it calls `ibv_end_poll`.
pub struct Poll<'a> {
    cq: *mut ibv_cq_ex,
    queue: PhantomData<&'a CqEx>,
}

macro_rules! readers {
    ($($name:ident -> $type:ty;)*) => {$(
        #[doc = concat!("`ibv_wc_", stringify!($name), "`. Panics if the queue lacks the field.")]
        #[inline(always)]
        pub fn $name(&self) -> $type {
            // SAFETY: a poll is under way.
            unsafe { (*self.cq).$name.expect("the CQ was created without this field")(self.cq) }
        }
    )*};
}

impl Poll<'_> {
    /// `ibv_next_poll`: whether there was another completion.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool, PollError> {
        // SAFETY: a poll is under way.
        present(unsafe { (*self.cq).next_poll.unwrap_unchecked()(self.cq) })
    }

    /// The request's number.
    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        // SAFETY: a poll is under way.
        unsafe { (*self.cq).wr_id }
    }

    /// How the request ended.
    #[inline(always)]
    pub fn status(&self) -> ibv_wc_status {
        // SAFETY: a poll is under way.
        unsafe { (*self.cq).status }
    }

    readers! {
        read_opcode -> ibv_wc_opcode;
        read_vendor_err -> u32;
        read_byte_len -> u32;
        read_imm_data -> u32;
        read_qp_num -> u32;
        read_src_qp -> u32;
        read_wc_flags -> u32;
        read_slid -> u32;
        read_sl -> u8;
        read_dlid_path_bits -> u8;
        read_cvlan -> u16;
        read_completion_ts -> u64;
        read_completion_wallclock_ns -> u64;
    }

    /// Reads those of `fields` that the completion's status makes valid.
    pub fn gather(&self, fields: u32) -> ibv_wc {
        let mut wc = ibv_wc { wr_id: self.wr_id(), status: self.status(), ..Default::default() };
        let has = |field| fields & field != 0;
        wc.qp_num = if has(IBV_WC_EX_WITH_QP_NUM) { self.read_qp_num() } else { 0 };
        if wc.status != IBV_WC_SUCCESS {
            return ibv_wc { vendor_err: self.read_vendor_err(), ..wc };
        }
        (wc.opcode, wc.wc_flags) = (self.read_opcode(), self.read_wc_flags());
        wc.byte_len = if has(IBV_WC_EX_WITH_BYTE_LEN) { self.read_byte_len() } else { 0 };
        if has(IBV_WC_EX_WITH_IMM) && wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV) != 0 {
            wc.__bindgen_anon_1.imm_data = self.read_imm_data();
        }
        wc.src_qp = if has(IBV_WC_EX_WITH_SRC_QP) { self.read_src_qp() } else { 0 };
        wc.slid = if has(IBV_WC_EX_WITH_SLID) { self.read_slid() as u16 } else { 0 };
        wc.sl = if has(IBV_WC_EX_WITH_SL) { self.read_sl() } else { 0 };
        wc.dlid_path_bits = if has(IBV_WC_EX_WITH_DLID_PATH_BITS) { self.read_dlid_path_bits() } else { 0 };
        wc
    }
}

impl Drop for Poll<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: a poll is under way.
        unsafe { (*self.cq).end_poll.unwrap_unchecked()(self.cq) }
    }
}

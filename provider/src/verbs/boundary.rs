//! What only C's word makes safe: getting from a public structure to the rest of its object, and using a lock that an
//! earlier call left held.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ptr;

use ferroce_verbs_abi::*;

use super::cq::Poller;
use super::*;
use crate::Result;
use crate::ffi::{Public, SendWr};
use crate::hw::{QueueLock, heap};
use crate::nic::Nic;

/// Defines the method that finds the context which an object's public structure names. As in libibverbs, that is the
/// context which gets the object's kernel commands.
macro_rules! contexts {
    ($($object:ident::$method:ident = $($public:ident).+;)*) => {$(
        impl<N: Nic> $object<N> {
            /// The context that the program's structure names.
            pub fn $method(&self) -> &'static Context<N> {
                // SAFETY: each structure starts with its `context`, by which libibverbs has found this back end. As
                // `Library::new` was promised, our context's address is right behind that `ibv_context`.
                unsafe { self.$($public).+.get().cast::<*mut ibv_context>().read().add(1).cast::<&Context<N>>().read() }
            }
        }
    )*};
}

contexts! {
    Ah::context = handle.public;
    Cq::named_context = public;
    Dm::context = public;
    Dmah::context = public;
    Mr::context = public;
    Mw::context = public;
    Pd::context = public;
    QpBase::named_context = public;
    Srq::named_context = public;
    Td::context = public;
    Xrcd::context = public;
}

/// Finds the object that starts at `address`, of which the caller has a reference to only a part.
///
/// # Safety
/// A live `T` must be there, in a [`heap::Place`].
#[inline(always)]
unsafe fn whole<T>(address: usize) -> &'static T {
    // SAFETY: the caller's promise. A place exposes its provenance.
    unsafe { &*ptr::with_exposed_provenance(address) }
}

/// Continues a batch or a polling session with `work`, on whichever thread its next call is made.
///
/// # Safety
/// The caller must be inside the batch or the session that parked the lock.
#[inline(always)]
unsafe fn resume<O, T, R>(object: &O, lock: &QueueLock<T>, work: impl FnOnce(&O) -> R) -> R {
    /// Apart, so that the usual thread makes no call and saves no registers.
    #[cold]
    #[inline(never)]
    unsafe fn adopt<O, T, R>(object: &O, lock: &QueueLock<T>, work: impl FnOnce(&O) -> R) -> R {
        // SAFETY: the caller's promise.
        unsafe { lock.adopt() };
        work(object)
    }
    // SAFETY: the caller's promise.
    if lock.is_parked_here() { work(object) } else { unsafe { adopt(object, lock, work) } }
}

impl<N: Nic> QpBase<N> {
    /// All of the QP, unless it was only opened.
    #[inline(always)]
    pub fn with_queues(&self) -> Option<&'static Qp<N>> {
        // Only an XRC target can be opened, and its type is in the cache line that a caller has just read.
        let has_queues = self.public.qp_type() != IBV_QPT_XRC_RECV || self.has_queues;
        // SAFETY: such a base is the first field of a `Qp`.
        has_queues.then(|| unsafe { whole(ptr::from_ref(self).addr()) })
    }

    /// All of an RC or UC QP.
    #[inline(always)]
    pub fn connected(&self) -> Option<&'static Qp<N>> {
        // SAFETY: only an XRC target can be a base without the rest of a `Qp`.
        (self.public.qp_type() <= IBV_QPT_UC).then(|| unsafe { whole(ptr::from_ref(self).addr()) })
    }

    /// Frees a QP that has been destroyed.
    ///
    /// # Safety
    /// Nothing may use it again.
    pub unsafe fn free(this: *const Self) {
        // SAFETY: the caller's promise.
        unsafe { if (*this).has_queues { heap::free(this.cast::<Qp<N>>()) } else { heap::free(this) } }
    }
}

impl<N: Nic> Qp<N> {
    /// The batch that [`Self::start_batch`] began.
    ///
    /// # Safety
    /// The caller must be inside that batch, and have no other builder of it.
    #[inline(always)]
    pub unsafe fn builder(&self) -> Builder<'_, N> {
        // SAFETY: the caller's promise.
        Builder { qp: self, sq: unsafe { self.sq.lock.parked_state() } }
    }

    /// `ibv_wr_complete`: publishes all of the batch, or none. It returns an errno.
    ///
    /// # Safety
    /// As for [`Self::builder`].
    #[inline(always)]
    pub unsafe fn complete_batch(&self) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            resume(
                self,
                &self.sq.lock,
                #[inline(always)]
                |qp| qp.publish_staged(qp.sq.lock.unpark()),
            )
        }
    }

    /// `ibv_wr_abort`.
    ///
    /// # Safety
    /// As for [`Self::builder`].
    pub unsafe fn abort_batch(&self) {
        // SAFETY: the caller's promise.
        unsafe { resume(self, &self.sq.lock, |qp| qp.sq.lock.unpark().staged.clear()) }
    }

    /// `ibv_bind_mw`: binds a window of type 1, under its next key.
    ///
    /// # Safety
    /// The region in `bind` must be null or a live one of this NIC.
    pub unsafe fn bind_window(&self, window: &Mw<N>, bind: &ibv_mw_bind) -> Result<()> {
        let rkey = window.public.rkey() & !0xff | window.public.rkey().wrapping_add(1) & 0xff;
        let mut wr = convert!(bind => ibv_send_wr { wr_id, send_flags; opcode: IBV_WR_BIND_MW, });
        wr.__bindgen_anon_2.bind_mw = ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw: window.public.get(),
            rkey,
            bind_info: bind.bind_info,
        };
        // SAFETY: the caller's promise. The list is this one request, which has no SGEs and no address handle.
        let (region, wr) =
            unsafe { (bind.bind_info.mr.cast::<Mr<N>>().as_ref(), SendWr::new(&wr, self.transport())) };
        self.post_bind(wr, region).map(|()| window.public.set_rkey(rkey))
    }
}

/// A CQ that `ibv_create_cq_ex` made. A plain CQ does without the rest.
#[repr(C)]
pub struct ExtendedCq<N: Nic> {
    /// It ends with the `ibv_cq`.
    pub cq: Cq<N>,
    _rest_of_public: Public<[u8; size_of::<ibv_cq_ex>() - size_of::<ibv_cq>()]>,
    /// Behind the CQ's lock.
    session: UnsafeCell<Session>,
}

impl<N: Nic> Cq<N> {
    /// The CQ that ends with `public`.
    ///
    /// # Safety
    /// It must be a live one of this NIC.
    #[inline(always)]
    pub unsafe fn from_public(public: *const ibv_cq) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { whole(public.addr() - offset_of!(Self, public)) }
    }
}

impl<N: Nic> ExtendedCq<N> {
    /// How many bytes follow its [`Cq`]. Zeros are valid for all of them.
    pub(super) const TRAILER: u16 = (size_of::<Self>() - size_of::<Cq<N>>()) as u16;

    /// `ibv_create_cq_ex`. The caller adds the functions.
    pub fn create(
        context: &'static Context<N>,
        wanted: &ibv_cq_init_attr_ex,
        channel: Option<i32>,
        parent: Option<&'static Pd<N>>,
    ) -> Result<&'static Self> {
        let cq = Cq::with_trailer(context, wanted, channel, parent, Self::TRAILER)?;
        // SAFETY: the CQ has just been made with that trailer.
        let this = unsafe { Self::from_public(cq.public.get()) };
        this.session(&mut cq.lock.lock()).1.has_rare_fields =
            wanted.wc_flags as u32 & (cq::TIMESTAMPS | IBV_WC_EX_WITH_CVLAN) != 0;
        Ok(this)
    }

    /// The CQ that has `public`.
    ///
    /// # Safety
    /// It must be a live one of this NIC, and extended.
    #[inline(always)]
    pub unsafe fn from_public(public: *const ibv_cq) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { whole(public.addr() - offset_of!(Cq<N>, public)) }
    }

    /// Its `ibv_cq_ex`.
    #[inline(always)]
    pub fn public(&self) -> &Public<ibv_cq_ex> {
        const { assert!(offset_of!(Cq<N>, public) + size_of::<ibv_cq>() == offset_of!(Self, _rest_of_public)) };
        // SAFETY: the two public fields are next to each other, and together are that structure.
        unsafe { whole(self.cq.public.get().addr()) }
    }

    /// Adds the session to the state behind this CQ's lock.
    #[inline(always)]
    pub(super) fn session<'a>(&'a self, poller: &'a mut Poller<N>) -> (&'a mut Poller<N>, &'a mut Session) {
        assert!(self.cq.lock.guards(poller));
        // SAFETY: the session is borrowed only together with that state.
        (poller, unsafe { &mut *self.session.get() })
    }

    /// `ibv_next_poll`, which returns an errno.
    ///
    /// # Safety
    /// The caller must be inside a polling session. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn next_poll<const TUNED: bool>(&self) -> i32 {
        // SAFETY: the caller's promise. With the lock parked here, no other thread takes it for its own.
        unsafe {
            if TUNED && self.cq.lock.is_parked_here() {
                return self.next_tuned(self.cq.lock.parked_state());
            }
            self.next_on_any_thread()
        }
    }

    /// # Safety
    /// The caller must be inside a polling session.
    #[inline(never)]
    unsafe fn next_on_any_thread(&self) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            self.cq.lock.adopt();
            self.next(self.cq.lock.parked_state())
        }
    }

    /// `ibv_end_poll`.
    ///
    /// # Safety
    /// If there is a polling session, the caller must be inside it.
    #[inline(always)]
    pub unsafe fn end_poll(&self) {
        // Programs do call it after a start that found nothing, and stock providers survive that.
        if self.cq.lock.is_parked() {
            // SAFETY: the caller's promise.
            unsafe {
                resume(
                    self,
                    &self.cq.lock,
                    #[inline(always)]
                    |this| this.cq.lock.unpark().release(),
                )
            }
        }
    }

    /// What the `ibv_wc_read_*` calls are about.
    ///
    /// # Safety
    /// The caller must be inside a polling session, and not step on while it has the reference.
    #[inline(always)]
    pub unsafe fn current(&self) -> &Session {
        // SAFETY: the caller's promise.
        unsafe { &*self.session.get() }
    }
}

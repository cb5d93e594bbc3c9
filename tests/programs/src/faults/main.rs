//! Makes and destroys one of everything, again and again, and each time has another of the provider's kernel
//! commands, mappings or allocations fail.
//!
//! The verb must give that errno, leave no kernel object behind, and work when it is called again. Once the device
//! is closed, the provider may hold no memory, mapping or descriptor.

mod injector;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::{fs, io};

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use injector::Kind;

type Undo = Box<dyn Fn() -> io::Result<()>>;

/// How many objects of a kind the context of `file` has.
fn count_handles(file: c_int, kind: u32) -> u32 {
    #[repr(C)]
    struct Call(ib_uverbs_ioctl_hdr, [ib_uverbs_attr; 3]);
    let (mut count, mut handles) = (0u32, [0u32; 64]);
    let attribute =
        |id: u32, len, data| ib_uverbs_attr { attr_id: id as u16, len, data, ..Default::default() };
    let header = ib_uverbs_ioctl_hdr {
        length: size_of::<Call>() as u16,
        object_id: UVERBS_OBJECT_DEVICE as u16,
        method_id: UVERBS_METHOD_INFO_HANDLES as u16,
        num_attrs: 3,
        driver_id: injector::driver(),
        ..Default::default()
    };
    let attributes = [
        attribute(UVERBS_ATTR_INFO_OBJECT_ID, 8, kind.into()),
        attribute(UVERBS_ATTR_INFO_HANDLES_LIST, size_of_val(&handles) as u16, handles.as_mut_ptr() as u64),
        attribute(UVERBS_ATTR_INFO_TOTAL_HANDLES, 4, &raw mut count as u64),
    ];
    // SAFETY: the attributes point at locals of their lengths.
    assert_eq!(unsafe { libc::ioctl(file, RDMA_VERBS_IOCTL as _, &mut Call(header, attributes)) }, 0);
    count
}

struct Session {
    kind: Kind,
    /// The device's file, while it is open.
    file: Option<c_int>,
    /// How to destroy what has been made, oldest first.
    made: Vec<(&'static str, Undo)>,
    /// The verb that met the failure, and whether it failed.
    injected: Option<(&'static str, bool)>,
}

impl Session {
    /// How many objects of each kind the kernel has. Doorbell pages are left out: a context keeps them for later.
    fn kernel_objects(&self) -> Option<[u32; 9]> {
        let file = self.file?;
        let kinds = [
            UVERBS_OBJECT_PD,
            UVERBS_OBJECT_MR,
            UVERBS_OBJECT_MW,
            UVERBS_OBJECT_DM,
            UVERBS_OBJECT_AH,
            UVERBS_OBJECT_CQ,
            UVERBS_OBJECT_QP,
            UVERBS_OBJECT_SRQ,
            UVERBS_OBJECT_XRCD,
        ];
        Some(kinds.map(|kind| count_handles(file, kind)))
    }

    /// Calls a verb, and once more if it was made to fail.
    fn call<T>(&mut self, verb: &'static str, call: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let before = self.kernel_objects();
        let (outcome, injected) = injector::watch(&call);
        if injected {
            self.injected = Some((verb, outcome.is_err()));
        }
        match outcome {
            Err(error) if injected && error.raw_os_error() != Some(libc::EOPNOTSUPP) => {
                assert_eq!(
                    error.raw_os_error(),
                    Some(self.kind.errno()),
                    "{verb}, with a failed {:?}",
                    self.kind
                );
                assert_eq!(self.kernel_objects(), before, "{verb}, with a failed {:?}", self.kind);
                injector::watch(call).0
            }
            outcome => outcome,
        }
    }

    /// Takes over the destruction of an object, which its handle could try only once.
    fn own<T: 'static>(
        &mut self,
        verb: &'static str,
        object: &Handle<T>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) {
        let raw = std::mem::ManuallyDrop::new(object.clone()).raw();
        // SAFETY: it is called until it succeeds, after everything that was made from the object.
        self.made.push((verb, Box::new(move || check(unsafe { destroy(raw) }))));
    }

    /// Makes an object, if the device has such a thing.
    fn make<T: 'static>(
        &mut self,
        verb: &'static str,
        create: impl Fn() -> io::Result<Handle<T>>,
        destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    ) -> Option<Handle<T>> {
        match self.call(verb, create) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => None,
            outcome => Some(outcome.expect(verb)).inspect(|object| self.own(verb, object, destroy.unwrap())),
        }
    }

    /// Makes an object with a constructor that `ferroce_verbs` does not wrap.
    fn make_raw<T: 'static>(
        &mut self,
        verb: &'static str,
        create: impl Fn() -> *mut T,
        destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    ) -> Option<Handle<T>> {
        // SAFETY: the callers give a constructor and its destructor, and the session keeps the parents.
        self.make(verb, || unsafe { Handle::adopt(create(), destroy.unwrap(), Vec::new) }, destroy)
    }

    fn run(&mut self, device: &Device) -> io::Result<()> {
        let verbs = library()?;
        let context = self.call("open_device", || device.open())?;
        assert!(context.is_ferroce());
        // SAFETY: the context is open.
        self.file = Some(unsafe { (*context.raw()).cmd_fd });
        let pd = self.make("PD", || context.alloc_pd(), Some(verbs.ibv_dealloc_pd)).unwrap();
        let memory = self.call("MR", || pd.register_new(4096, ALL_ACCESS))?;
        self.own("MR", &memory.handle, verbs.ibv_dereg_mr);
        self.make_rare_memory(&context, &pd);
        self.make_queues(&context, &pd, &memory)?;
        while let Some((verb, destroy)) = self.made.pop() {
            self.call(verb, destroy)?;
        }
        assert_eq!(self.kernel_objects(), Some([0; _]));
        self.file = None;
        // SAFETY: nothing is left of the context, and its handles are never dropped.
        self.call("close_device", || check(unsafe { (verbs.ibv_close_device)(context.raw()) }))
    }

    fn make_rare_memory(&mut self, context: &Context, pd: &Pd) {
        let (operations, dereg) = (context.extended(), library().ok().map(|verbs| verbs.ibv_dereg_mr));

        // SAFETY: live objects, and attributes that outlast the calls.
        unsafe {
            self.make("MW", || pd.alloc_mw(IBV_MW_TYPE_1), (*context.raw()).ops.dealloc_mw);
            self.make_raw("null MR", || operations.alloc_null_mr.unwrap()(pd.raw()), dereg);
            let wanted = || ibv_alloc_dm_attr { length: 64, ..Default::default() };
            let alloc = || operations.alloc_dm.unwrap()(context.raw(), &mut wanted());
            if let Some(memory) = self.make_raw("DM", alloc, operations.free_dm) {
                let register =
                    || operations.reg_dm_mr.unwrap()(pd.raw(), memory.raw(), 0, 64, IBV_ACCESS_ZERO_BASED);
                self.make_raw("MR of DM", register, dereg);
            }
        }
    }

    fn make_queues(&mut self, context: &Context, pd: &Pd, memory: &Mr) -> io::Result<()> {
        let (verbs, operations, path) = (library()?, context.extended(), context.local_path(1)?);
        let (destroy_cq, destroy_qp, destroy_srq) =
            (Some(verbs.ibv_destroy_cq), Some(verbs.ibv_destroy_qp), Some(verbs.ibv_destroy_srq));
        let has_datagrams =
            self.make("AH", || pd.create_ah(&path.address), Some(verbs.ibv_destroy_ah)).is_some();
        let channel = context.create_channel()?;
        self.own("channel", &channel, verbs.ibv_destroy_comp_channel);
        let cq = self.make("CQ", || context.create_cq(15, Some(&channel)), destroy_cq).unwrap();
        let fields = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        let timed = || context.create_cq_ex(&CqSpec { entries: 100, fields, ..Default::default() });
        let other = self.make("CQ with a clock", || timed().map(|cq| (*cq).clone()), destroy_cq);
        let other = other.or_else(|| self.make("CQ", || context.create_cq(100, None), destroy_cq)).unwrap();
        let srq = self.make("SRQ", || pd.create_srq(8, 2), destroy_srq);
        // SAFETY: this thread alone uses the queues.
        let thread = self.make("TD", || unsafe { context.alloc_td() }, operations.dealloc_td);
        let parent =
            self.make("parent domain", || pd.parent_domain(thread.as_ref()), Some(verbs.ibv_dealloc_pd));

        let plain = QpSpec { recv_cq: other.clone(), ..QpSpec::new(IBV_QPT_RC, &cq) };
        let large = ibv_qp_cap { max_send_sge: 8, max_inline_data: 200, ..plain.cap };
        // With these, ConnectX-5 runs out of dedicated doorbells.
        let specs = [
            QpSpec { srq, ..plain.clone() },
            QpSpec { cap: large, ..plain.clone() },
            QpSpec { kind: IBV_QPT_UC, ..plain.clone() },
            QpSpec { kind: IBV_QPT_UD, ..plain.clone() }.with_builder(),
            plain.clone().with_builder(),
        ];
        for spec in specs.iter().filter(|spec| has_datagrams || spec.kind != IBV_QPT_UD) {
            self.make("QP", || pd.create_qp(spec).map(|qp| qp.handle), destroy_qp);
        }
        if let Some(xrcd) = self.make("XRCD", || context.open_xrcd(), operations.close_xrcd) {
            self.make("XRC SRQ", || pd.create_xrc_srq(&xrcd, &cq, 8, 1), destroy_srq);
            let target = QpSpec { xrcd: Some(xrcd.clone()), ..QpSpec::new(IBV_QPT_XRC_RECV, &cq) };
            let handle = self.make("XRC target", || pd.create_qp(&target).map(|qp| qp.handle), destroy_qp);
            let wanted = ibv_qp_open_attr {
                comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                qp_num: Qp { handle: handle.unwrap(), cap: plain.cap }.number(),
                xrcd: xrcd.raw(),
                qp_type: IBV_QPT_XRC_RECV,
                ..Default::default()
            };
            // SAFETY: a live context and domain.
            let open = || unsafe { operations.open_qp.unwrap()(context.raw(), &mut { wanted }) };
            self.make_raw("opened QP", open, destroy_qp);
        }

        // Traffic on a last QP shows that the context and the CQs still work.
        let qp = self.call("QP", || parent.as_ref().unwrap_or(pd).create_qp(&plain))?;
        self.own("QP", &qp, verbs.ibv_destroy_qp);
        for (attributes, mask) in path.transitions(IBV_QPT_RC, qp.number()) {
            self.call("modify_qp", || qp.modify(&attributes, mask))?;
        }
        memory.write(0, b"all well");
        qp.post_recv(&mut RecvWr::new(1, &[memory.sge(64, 8)]))?;
        qp.post_send(&mut SendWr::new(2, Op::Send, &[memory.sge(0, 8)]))?;
        let resized = self.call("resize_cq", || cq.resize(200));
        assert!(resized.err().is_none_or(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP)));
        assert_eq!([other.wait(1)?[0], cq.wait(1)?[0]].map(|wc| (wc.wr_id, wc.status)), [(1, 0), (2, 0)]);
        assert_eq!(memory.read(64, 8), b"all well");
        Ok(())
    }
}

fn main() -> io::Result<()> {
    let device = devices()?.pop().ok_or(io::ErrorKind::NotFound)?;
    let descriptors = || fs::read_dir("/proc/self/fd").map(Iterator::count);
    // From here on, the emulator has descriptors of its own, and this thread has room for its last explanation.
    assert!(device.open()?.create_cq(0, None).is_err());
    let before = descriptors()?;
    for kind in [Kind::Allocation, Kind::Mapping, Kind::Command] {
        let mut tolerated = BTreeSet::new();
        for ordinal in 0.. {
            injector::plan(kind, ordinal);
            let mut session = Session { kind, file: None, made: Vec::new(), injected: None };
            session.run(&device)?;
            let left = (injector::held(), descriptors()?);
            assert_eq!(
                left,
                (Vec::new(), before),
                "after {kind:?} {ordinal} failed in {:?}",
                session.injected
            );
            let Some((verb, failed)) = session.injected else {
                println!("{kind:?}: failed {ordinal} in turn; survived in {tolerated:?}");
                break;
            };
            tolerated.extend((!failed).then_some(verb));
        }
    }
    Ok(())
}

//! A device gives as many objects as it advertises, and no more.

use std::any::Any;
use std::io;

use ferroce_emulator::fabric::{Key, KeyKind, ProcessId, State, Table};
use zerocopy::FromZeros;

use super::*;

/// Makes `limit` objects in all with `create`, but for forged records that stand in for most, and then one too many.
fn assert_holds<T: Copy, const N: usize>(
    bench: &Bench,
    (name, limit): (&str, i32),
    (table, record): (fn(&mut State) -> &mut Table<T, N>, T),
    existing: i32,
    create: impl Fn() -> io::Result<Box<dyn Any>>,
) {
    let forge = |change: &dyn Fn(&mut State)| {
        let mut machine = KERNEL.lock().unwrap();
        // SAFETY: the records name no memory.
        change(unsafe { machine.fabric_mut() });
    };
    forge(&|fabric| {
        (existing + 1..limit).for_each(|_| _ = table(fabric).insert(ProcessId::FABRIC, record).unwrap());
        fabric.object_counts[0].fill(u32::MAX);
    });
    let last = create().unwrap();
    assert_eq!(create().unwrap_err().raw_os_error(), Some(libc::ENOMEM), "{name}");
    bench.assert_reported(&format!("its {name} is {limit}"));
    drop(last);
    create().unwrap();
    forge(&|fabric| table(fabric).remove_all(ProcessId::FABRIC));
}

#[test]
fn each_advertised_number_of_objects_holds() {
    fn boxed(made: io::Result<impl Any>) -> io::Result<Box<dyn Any>> {
        Ok(Box::new(made?))
    }
    let bench = Bench::new();
    let (Bench { context, pd, .. }, limits) = (&bench, bench.context.query_device().unwrap());
    let window = Key { kind: KeyKind::WindowType1, ..Key::new_zeroed() };
    assert_holds(
        &bench,
        ("max_pd", limits.max_pd),
        (|fabric| &mut fabric.pds, FromZeros::new_zeroed()),
        1,
        || boxed(context.alloc_pd()),
    );
    assert_holds(
        &bench,
        ("max_cq", limits.max_cq),
        (|fabric| &mut fabric.cqs, FromZeros::new_zeroed()),
        2,
        || boxed(context.create_cq(1, None)),
    );
    assert_holds(
        &bench,
        ("max_srq", limits.max_srq),
        (|fabric| &mut fabric.srqs, FromZeros::new_zeroed()),
        0,
        || boxed(pd.create_srq(1, 1)),
    );
    assert_holds(
        &bench,
        ("max_mr", limits.max_mr),
        (|fabric| &mut fabric.keys, Key::new_zeroed()),
        1,
        || boxed(pd.register_new(1, 0)),
    );
    assert_holds(&bench, ("max_mw", limits.max_mw), (|fabric| &mut fabric.keys, window), 0, || {
        boxed(pd.alloc_mw(IBV_MW_TYPE_1))
    });
}

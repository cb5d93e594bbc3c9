//! Shows what the provider makes of its environment. It has the emulator built in, as a set-uid program
//! takes no `LD_PRELOAD`.

use ferroce_rig::*;

fn main() {
    plug_in("mlx5_0", "cx5", Link::Roce);
    let context = Context::open_first().unwrap();
    assert!(drives(&context));
    let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(1, None).unwrap());
    let qp = pd.create_qp(&QpSpec::new(IBV_QPT_RC, &cq)).unwrap();
    // SAFETY: getauxval only reads the process's auxiliary vector.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    println!("privileged: {privileged}; a CQE has {} bytes", layout(&qp).completions[0].entry_bytes);
}

//! UCX on the stock provider: under its memory hooks, and with the transports that write their own WQEs.

use ferroce_tests::Provider;

use crate::cx5;

#[test]
fn every_transport_is_offered_and_carries_data() {
    let setup = cx5().provider(Provider::Stock).flags("--expect-traffic");
    for (transport, test) in [
        ("rc_verbs", "am_lat -D short -s 32"),
        ("rc_mlx5", "am_lat -D short -s 32"),
        ("rc_mlx5", "put_bw -D zcopy -s 65536"),
        ("ud_mlx5", "am_bw -D bcopy -s 2000"),
    ] {
        let line = format!("ucx_perftest -d mlx5_0:1 -x {transport} -t {test} -n 100 -w 1");
        setup.pair(&line).assert_served().client.assert_prints("Final:");
    }
}

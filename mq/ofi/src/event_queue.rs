//! Event queues, which many programs open out of habit. They stay empty: there are no connections
//! to manage, and addresses and registrations are ready when their calls return.

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use crate::abi::*;
use crate::boundary::*;

pub extern "C" fn open(
    _: Unused,
    attributes: &fi_eq_attr,
    out: Out<Box<fid_eq>>,
    context: Context,
) -> c_int {
    const EMPTY: fi_ops_eq = fi_ops_eq::refusing::<FI_EAGAIN>();
    const CALLS: fi_ops_eq = fi_ops_eq {
        read: EMPTY.read,
        readerr: EMPTY.readerr,
        sread: wait as _,
        strerror: crate::queue::explain as _,
        ..fi_ops_eq::refusing::<FI_ENOSYS>()
    };
    status(|| {
        allow(attributes.flags, FI_AFFINITY)?;
        let waits = [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD];
        require(waits.contains(&attributes.wait_obj), FI_ENOSYS)?;
        hand_over(fid_eq { fid: fid::closable::<fid_eq>(FI_CLASS_EQ, context), ops: &CALLS }, out)
    })
}

extern "C" fn wait(_: Unused, _: Unused, _: Unused, _: usize, milliseconds: c_int) -> isize {
    thread::sleep(u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis));
    (-FI_EAGAIN).into()
}

//! The tables of functions through which libfabric's inline calls reach a provider.

/// An `extern "C"` function with the signature that libfabric gives its slot.
pub type Function = *const ();
pub type Table<T> = &'static T;

/// Fits any slot that returns an error number: C lets a function ignore its arguments, and both
/// `int` and `ssize_t` come back in the same register.
extern "C" fn refuse<const ERROR: i16>() -> isize {
    (-ERROR).into()
}

macro_rules! tables {
    ($($name:ident { $($slot:ident,)* })*) => {
        structures!($($name { size: usize, $($slot: Function,)* })*);

        $(impl $name {
            /// A table whose every call fails with `ERROR`.
            pub const fn refusing<const ERROR: i16>() -> Self {
                Self { size: size_of::<Self>(), $($slot: refuse::<ERROR> as _,)* }
            }
        })*
    };
}

tables! {
    fi_ops { close, bind, control, ops_open, tostr, ops_set, }
    fi_ops_fabric { domain, passive_ep, eq_open, wait_open, trywait, }
    fi_ops_domain {
        av_open, cq_open, endpoint, scalable_ep, cntr_open, poll_open, stx_ctx, srx_ctx,
        query_atomic, query_collective,
    }
    fi_ops_mr { reg, regv, regattr, }
    fi_ops_av { insert, insertsvc, insertsym, remove, lookup, straddr, av_set, }
    fi_ops_eq { read, readerr, write, sread, strerror, }
    fi_ops_cq { read, readfrom, readerr, sread, sreadfrom, signal, strerror, }
    fi_ops_cntr { read, readerr, add, set, wait, adderr, seterr, }
    fi_ops_ep { cancel, getopt, setopt, tx_ctx, rx_ctx, rx_size_left, tx_size_left, }
    fi_ops_cm { setname, getname, getpeer, connect, listen, accept, reject, shutdown, join, }
    fi_ops_msg { recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata, }
    fi_ops_tagged { recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata, }
    fi_ops_rma { read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata, }
    fi_ops_atomic {
        write, writev, writemsg, inject, readwrite, readwritev, readwritemsg, compwrite, compwritev,
        compwritemsg, writevalid, readwritevalid, compwritevalid,
    }
    fi_ops_collective {
        barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather,
        msg,
    }
}

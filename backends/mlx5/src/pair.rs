//! A queue pair that only sends, with a collapsed completion queue of its own, and its states.
//!
//! A collapsed queue has one entry, which each completion overwrites. Nobody has to consume it.

use std::sync::Arc;

use halyard_hal::Result;
use halyard_rdma::{Owned, Route};

use crate::adapter::Adapter;
use crate::buffer::Umem;
use crate::formats::firmware::*;
use crate::library::Object;
use crate::mailbox::Mailbox;
use crate::uar::Uar;

/// The least that firmware takes for a completion queue.
pub const COMPLETION_BYTES: usize = 4096;
/// The queue pair's doorbell record, and then the completion queue's.
pub const RECORD_BYTES: usize = 16;
/// The longest message is 1 GiB.
pub const MESSAGE_LOG: u32 = 30;

/// The offsets of a pair's parts: the first two in the work memory, the last in that of the records.
#[derive(Clone, Copy)]
pub struct Site {
    pub blocks: usize,
    pub entry: usize,
    pub record: usize,
}

pub struct Pair {
    // Firmware refuses to destroy what another object uses, so these drop in this order.
    queue: Owned<Object>,
    _completions: Owned<Object>,
    pub uar: Arc<Uar>,
    pub number: u32,
    pub site: Site,
    is_dc: bool,
}

impl Pair {
    /// The pair must not outlive either memory.
    pub fn new(
        adapter: &Adapter,
        [work, records]: [&Umem; 2],
        site: Site,
        uar: Arc<Uar>,
        is_dc: bool,
    ) -> Result<Self> {
        let mut command = Mailbox::new(CMD_OP_CREATE_CQ, create_cq_in::BYTES);
        command.set(create_cq_in::cq_umem_valid, true);
        command.set(create_cq_in::cq_umem_id, work.number);
        command.set(create_cq_in::cq_umem_offset, site.entry as u64);
        for (field, value) in [
            (cqc::cc, 1),
            (cqc::oi, 1),
            (cqc::log_cq_size, (COMPLETION_BYTES / 64).ilog2()),
            (cqc::uar_page, uar.page()),
            (cqc::c_eqn, adapter.event_queue),
            (cqc::dbr_umem_valid, 1),
            (cqc::dbr_umem_id, records.number),
            (cqc::dbr_addr, site.record as u32 + 8),
        ] {
            command.set(field.within(create_cq_in::cq_context), value);
        }
        let (_completions, answer) =
            adapter.create(&command, create_cq_out::BYTES, "a completion queue")?;
        let completions = answer.get(create_cq_out::cqn);

        let mut command = Mailbox::new(CMD_OP_CREATE_QP, create_qp_in::BYTES);
        command.set(create_qp_in::wq_umem_valid, true);
        command.set(create_qp_in::wq_umem_id, work.number);
        command.set(create_qp_in::wq_umem_offset, site.blocks as u64);
        for (field, value) in [
            (qpc::st, if is_dc { QPC_ST_DCI } else { QPC_ST_RC }),
            (qpc::pm_state, QPC_PM_STATE_MIGRATED),
            (qpc::pd, adapter.domain_number),
            (qpc::uar_page, uar.page()),
            (qpc::log_sq_size, ((site.entry - site.blocks) / SEND_WQE_BB as usize).ilog2()),
            (qpc::rq_type, QPC_RQ_TYPE_ZERO_SIZE_RQ),
            (qpc::cqn_snd, completions),
            (qpc::cqn_rcv, completions),
            (qpc::ts_format, adapter.can.timestamp_format),
            (qpc::dbr_umem_valid, 1),
            (qpc::dbr_umem_id, records.number),
            (qpc::dbr_addr, site.record as u32),
        ] {
            command.set(field.within(create_qp_in::qpc), value);
        }
        let (queue, answer) = adapter.create(&command, create_qp_out::BYTES, "a queue pair")?;
        Ok(Self { queue, _completions, uar, number: answer.get(create_qp_out::qpn), site, is_dc })
    }

    /// Takes it from reset to ready to send. On DC, `route` gives only what all peers share.
    pub fn connect(&self, adapter: &Adapter, route: &Route, peer_number: u32) -> Result<()> {
        let (port, can, reads_log) = (&adapter.port, &adapter.can, route.reads.ilog2());
        let path = |field: Field| field.within(qpc::primary_address_path);
        let own_port = (path(ads::vhca_port_num), port.number.into());

        let partition = (path(ads::pkey_index), port.partition_index.into());
        let mut fields = vec![(qpc::pm_state, QPC_PM_STATE_MIGRATED.into()), own_port, partition];
        if !self.is_dc {
            fields.extend([(qpc::rre, 1), (qpc::rwe, 1)]);
        }
        if !self.is_dc && can.atomics {
            let mode = if can.masked_atomics[0] { ATOMIC_MODE_8B } else { ATOMIC_MODE_IB_COMP };
            fields.extend([(qpc::rae, 1), (qpc::atomic_mode, mode.into())]);
        }
        self.step(adapter, CMD_OP_RST2INIT_QP, "initialise", fields)?;

        let mut fields =
            vec![(qpc::mtu, route.mtu.into()), (qpc::log_msg_max, MESSAGE_LOG.into()), own_port];
        fields.extend(
            self.path(adapter, route)?.into_iter().map(|(field, value)| (path(field), value)),
        );
        if !self.is_dc {
            fields.extend([
                (qpc::remote_qpn, peer_number.into()),
                (qpc::log_rra_max, reads_log.into()),
            ]);
        }
        self.step(adapter, CMD_OP_INIT2RTR_QP, "connect", fields)?;

        let reads_log = if self.is_dc { reads_log.min(can.dc_reads_log) } else { reads_log };
        let fields = vec![
            (qpc::log_sra_max, reads_log.into()),
            (qpc::retry_count, route.retries.into()),
            (path(ads::ack_timeout), route.timeout.into()),
        ];
        self.step(adapter, CMD_OP_RTR2RTS_QP, "start", fields)
    }

    /// Takes it from any state back to reset, where its counts start again from 0.
    pub fn reset(&self, adapter: &Adapter) -> Result<()> {
        let mut command = Mailbox::new(CMD_OP_2RST_QP, qp_2rst_in::BYTES);
        command.set(qp_2rst_in::qpn, self.number);
        self.modify(adapter, &command, "reset")
    }

    fn path(&self, adapter: &Adapter, route: &Route) -> Result<Vec<(Field, u128)>> {
        let (path, header) = (&route.path, &route.path.grh);
        let is_ethernet = adapter.port.address.is_ethernet();
        let mut fields = match is_ethernet {
            true => vec![
                (ads::eth_prio, (path.sl & 7).into()),
                (ads::dscp, (header.traffic_class >> 2).into()),
            ],
            false => vec![(ads::sl, path.sl.into())],
        };
        if self.is_dc {
            return Ok(fields);
        }
        if is_ethernet {
            let vector = adapter.vector(route)?;
            let [a, b, c, d, e, f] = vector.rmac;
            fields.push((ads::rmac_47_32, u16::from_be_bytes([a, b]).into()));
            fields.push((ads::rmac_31_0, u32::from_be_bytes([c, d, e, f]).into()));
            fields.push((ads::udp_sport, vector.rlid.get().into()));
        } else {
            fields.extend([(ads::rlid, path.dlid.into()), (ads::grh, path.is_global.into())]);
        }
        if path.is_global != 0 {
            // SAFETY: both members of the union are plain bytes.
            fields.push((ads::rgid_rip, u128::from_be_bytes(unsafe { header.dgid.raw })));
            fields.push((ads::src_addr_index, header.sgid_index.into()));
            fields.push((ads::hop_limit, header.hop_limit.into()));
            fields.push((ads::tclass, header.traffic_class.into()));
        }
        Ok(fields)
    }

    /// The three forward steps have mailboxes of one layout.
    fn step(
        &self,
        adapter: &Adapter,
        opcode: u32,
        verb: &str,
        fields: Vec<(Field, u128)>,
    ) -> Result<()> {
        let mut command = Mailbox::new(opcode, rst2init_qp_in::BYTES);
        command.set(rst2init_qp_in::qpn, self.number);
        for (field, value) in fields {
            command.set(field.within(rst2init_qp_in::qpc), value);
        }
        self.modify(adapter, &command, verb)
    }

    fn modify(&self, adapter: &Adapter, command: &Mailbox, verb: &str) -> Result<()> {
        let action = format_args!("{verb} a queue pair on {}", adapter.port);
        // SAFETY: the pair is alive, and the sizes are the mailboxes'.
        let call = |input, size, output, room| unsafe {
            (adapter.direct.mlx5dv_devx_obj_modify)(self.queue.as_ptr(), input, size, output, room)
        };
        command.run(rst2init_qp_out::BYTES, action, call).map(drop)
    }
}

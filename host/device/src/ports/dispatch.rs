//! Which handler serves a verb, and how the verb reports its outcome.

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::ports::*;
use verbring_abi::verbs::{names, next_rkey};

use super::Handlers;
use super::block::Block;

impl Handlers {
    pub fn call(&self, verb: Verb, address: u64) {
        let block = Block { handlers: self, address };
        macro_rules! read {
            ($call:ty, $field:expr) => {{
                let field: fn(Completion) -> _ = $field;
                block.or_zero(|handlers: &Self, call: $call| {
                    handlers.current_completion(call.cq).map(field)
                })
            }};
        }
        macro_rules! text {
            ($call:ty, $name:path) => {
                block.pointer(|handlers: &Self, call: $call| {
                    handlers.show_text($name(zerocopy::transmute!(call)))
                })
            };
        }
        let outcome = match verb {
            Verb::GetDeviceList => block.pointer(Self::get_device_list),
            Verb::GetDeviceName => block.pointer(Self::get_device_name),
            Verb::OpenDevice => block.pointer(Self::open_device),
            Verb::VerbsGetCtx => block.pointer(Self::verbs_get_ctx),
            Verb::AllocPd => block.pointer(Self::alloc_pd),
            Verb::RegMr => block.pointer(Self::reg_mr),
            Verb::RegMrExtents => block.pointer(Self::reg_mr_extents),
            Verb::AllocMw => block.pointer(Self::alloc_mw),
            Verb::CreateCompChannel => block.pointer(Self::create_comp_channel),
            Verb::CreateCq => block.pointer(Self::create_cq),
            Verb::CreateCqEx => block.pointer(Self::create_cq_ex),
            Verb::CqExToCq => block.pointer(Self::cq_ex_to_cq),
            Verb::OpenXrcd => block.pointer(Self::open_xrcd),
            Verb::CreateSrq => block.pointer(Self::create_srq),
            Verb::CreateSrqEx => block.pointer(Self::create_srq_ex),
            Verb::CreateQp => block.pointer(Self::create_qp),
            Verb::CreateQpEx => block.pointer(Self::create_qp_ex),
            Verb::OpenQp => block.pointer(Self::open_qp),
            Verb::CreateAh => block.pointer(Self::create_ah),
            Verb::CreateAhFromWc => block.pointer(Self::create_ah_from_wc),
            Verb::CreateWq => block.pointer(Self::create_wq),
            Verb::CreateRwqIndTable => block.pointer(Self::create_rwq_ind_table),
            Verb::CreateFlow => block.pointer(Self::create_flow),
            Verb::QueryDevice => block.errno(Self::query_device),
            Verb::QueryDeviceEx => block.errno(Self::query_device_ex),
            Verb::QueryRtValuesEx => block.errno(Self::query_rt_values_ex),
            Verb::QueryPort => block.errno(Self::query_port),
            Verb::QueryPortInline => block.errno(Self::query_port_inline),
            Verb::QueryGidEntry => block.errno(Self::query_gid_entry),
            Verb::DeallocPd => block.errno(Self::dealloc_pd),
            Verb::ReregMrExtents => block.errno(Self::rereg_mr_extents),
            Verb::DeregMr => block.errno(Self::dereg_mr),
            Verb::BindMw => block.errno(Self::bind_mw),
            Verb::DeallocMw => block.errno(Self::dealloc_mw),
            Verb::DestroyCompChannel => block.errno(Self::destroy_comp_channel),
            Verb::ResizeCq => block.errno(Self::resize_cq),
            Verb::ReqNotifyCq => block.errno(Self::req_notify_cq),
            Verb::StartPoll => block.errno(Self::start_poll),
            Verb::NextPoll => block.errno(Self::next_poll),
            Verb::DestroyCq => block.errno(Self::destroy_cq),
            Verb::CloseXrcd => block.errno(Self::close_xrcd),
            Verb::ModifySrq => block.errno(Self::modify_srq),
            Verb::QuerySrq => block.errno(Self::query_srq),
            Verb::GetSrqNum => block.errno(Self::get_srq_num),
            Verb::DestroySrq => block.errno(Self::destroy_srq),
            Verb::ModifyQp => block.errno(Self::modify_qp),
            Verb::QueryQp => block.errno(Self::query_qp),
            Verb::DestroyQp => block.errno(Self::destroy_qp),
            Verb::PostSend => block.errno(Self::post_send),
            Verb::PostSendAll => block.errno(Self::post_send_all),
            Verb::PostRecv => block.errno(Self::post_recv),
            Verb::PostSrqRecv => block.errno(Self::post_srq_recv),
            Verb::PostWqRecv => block.errno(Self::post_wq_recv),
            Verb::DestroyAh => block.errno(Self::destroy_ah),
            Verb::AttachMcast => block.errno(Self::attach_mcast),
            Verb::DetachMcast => block.errno(Self::detach_mcast),
            Verb::ModifyWq => block.errno(Self::modify_wq),
            Verb::DestroyWq => block.errno(Self::destroy_wq),
            Verb::DestroyRwqIndTable => block.errno(Self::destroy_rwq_ind_table),
            Verb::DestroyFlow => block.errno(Self::destroy_flow),
            Verb::Enable => block.errno(Self::enable),
            Verb::AttachNotifier => block.errno(Self::attach_notifier),
            Verb::EnableDirect => block.errno(Self::enable_direct),
            Verb::ShareQp => block.pointer(Self::share_qp),
            Verb::MapPeer => block.value(Self::map_peer),
            Verb::UnmapPeer => block.errno(Self::unmap_peer),
            Verb::WakePeer => block.value(Self::wake_peer),
            Verb::OpenCmChannel => block.pointer(Self::open_cm_channel),
            Verb::CloseCmChannel => block.errno(Self::close_cm_channel),
            Verb::CmCommand => block.errno(Self::cm_command),
            Verb::CloseDevice => block.minus_one(Self::close_device),
            Verb::QueryGid => block.minus_one(Self::query_gid),
            Verb::QueryPkey => block.minus_one(Self::query_pkey),
            Verb::ReregMr => block.minus_one(Self::rereg_mr),
            Verb::GetCqEvent => block.minus_one(Self::get_cq_event),
            Verb::GetAsyncEvent => block.minus_one(Self::get_async_event),
            Verb::InitAhFromWc => block.minus_one(Self::init_ah_from_wc),
            Verb::GetMrLkey => block.or_zero(Self::get_mr_lkey),
            Verb::GetQpNum => block.or_zero(Self::get_qp_num),
            Verb::SetPoolAddress => block.or_zero(Self::set_pool_address),
            Verb::FreeDeviceList => block.value(Self::free_device_list),
            Verb::GetDeviceGuid => block.value(Self::get_device_guid),
            Verb::PollCq => block.value(Self::poll_cq),
            Verb::PollCqExtended => block.value(Self::poll_cq_extended),
            Verb::EndPoll => block.value(Self::end_poll),
            Verb::AckCqEvents => block.value(Self::ack_cq_events),
            Verb::AckAsyncEvent => block.value(Self::ack_async_event),
            Verb::IsQptSupported => block.value(Self::is_qpt_supported),
            Verb::Submit => block.value(|this: &Self, _: Submit| this.workers.submit_published()),
            Verb::Hello => block.value(Self::hello),
            Verb::AttachRing => block.value(Self::attach_ring),
            Verb::ResolveEthL2FromGid => block.mac(Self::resolve_ethernet),
            Verb::WcReadOpcode => read!(WcReadOpcode, |entry| entry.wc.opcode),
            Verb::WcReadVendorErr => read!(WcReadVendorErr, |entry| entry.wc.vendor_err),
            Verb::WcReadByteLen => read!(WcReadByteLen, |entry| entry.wc.byte_len),
            Verb::WcReadImmData => read!(WcReadImmData, |entry| entry.wc.imm_data),
            Verb::WcReadInvalidatedRkey => read!(WcReadInvalidatedRkey, |entry| entry.wc.imm_data),
            Verb::WcReadQpNum => read!(WcReadQpNum, |entry| entry.wc.qp_num),
            Verb::WcReadSrcQp => read!(WcReadSrcQp, |entry| entry.wc.src_qp),
            Verb::WcReadWcFlags => read!(WcReadWcFlags, |entry| entry.wc.wc_flags),
            Verb::WcReadSlid => read!(WcReadSlid, |entry| entry.wc.slid.into()),
            Verb::WcReadSl => read!(WcReadSl, |entry| entry.wc.sl),
            Verb::WcReadDlidPathBits => read!(WcReadDlidPathBits, |entry| entry.wc.dlid_path_bits),
            Verb::WcReadCompletionTs => read!(WcReadCompletionTs, |entry| entry.timestamp),
            Verb::WcReadCvlan => read!(WcReadCvlan, |entry| entry.wc.cvlan),
            Verb::WcReadFlowTag => read!(WcReadFlowTag, |entry| entry.flow_tag),
            Verb::WcStatusStr => text!(WcStatusStr, names::wc_status),
            Verb::NodeTypeStr => text!(NodeTypeStr, names::node_type),
            Verb::PortStateStr => text!(PortStateStr, names::port_state),
            Verb::EventTypeStr => text!(EventTypeStr, names::event_type),
            Verb::RateToMult => block.value(|_, call: RateToMult| names::rate_to_mult(call.rate)),
            Verb::MultToRate => block.value(|_, call: MultToRate| names::mult_to_rate(call.mult)),
            Verb::RateToMbps => block.value(|_, call: RateToMbps| names::rate_to_mbps(call.rate)),
            Verb::MbpsToRate => block.value(|_, call: MbpsToRate| names::mbps_to_rate(call.mbps)),
            Verb::IncRkey => block.value(|_, call: IncRkey| next_rkey(call.rkey)),
            // The host never forks on a guest's behalf.
            Verb::ForkInit => block.value(|_, _: ForkInit| 0),
            _ => Err(Errno::EOPNOTSUPP),
        };
        if let Err(errno) = outcome {
            tracing::debug!(verb = verb.name(), address, %errno, "an unusable block");
        }
    }
}

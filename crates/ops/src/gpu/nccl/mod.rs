//! Sums of gradients over CUDA devices by NCCL, on a stream beside that of the kernels.

mod library;

use std::sync::{Arc, mpsc};

use burn::tensor::{DType, Device};
use cubecl_server::server::BufferBinding;
use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUstream};

use self::library::{Communicator, F32, Nccl, SUM, UniqueId};
use super::cuda::{Context, Outcome, dispatch, submit};
use super::device::{Buffer, Gpu};
use super::node::{constant, values_of};
use crate::{HostValues, Slot};

/// What the members of one group join by.
pub type GroupId = [u8; 128];

/// A new group, or why there can be none.
pub fn new_group() -> Result<GroupId, String> {
    let (nccl, mut id) = (Nccl::get()?, UniqueId([0; _]));
    // SAFETY: the pointer is to a place for one id.
    nccl.check(unsafe { (nccl.get_unique_id)(&mut id) }).map(|()| id.0)
}

/// Whether NCCL is installed.
pub fn check_library() -> Result<(), String> {
    Nccl::get().map(drop)
}

/// Kept as long as the process: destroying a communicator waits for members that may be gone.
#[derive(Clone, Copy)]
struct Handles {
    communicator: Communicator,
    stream: CUstream,
    event: CUevent,
}

// SAFETY: the handles are only carried; they are used on their device's thread alone.
unsafe impl Send for Handles {}

impl Handles {
    fn sum(self, context: &mut Context, buffers: &[BufferBinding], lens: &[usize]) -> Outcome {
        let addresses = buffers.iter().map(|buffer| context.address(buffer));
        let (addresses, nccl) = (addresses.collect::<Outcome<Vec<_>>>()?, Nccl::get()?);
        self.order(context.stream()?, self.stream)?;
        // SAFETY: `len` f32 values lie at each address, and `in_flight` keeps them there.
        unsafe {
            nccl.check((nccl.group_start)())?;
            for (at, &len) in addresses.into_iter().zip(lens) {
                nccl.check((nccl.all_reduce)(
                    at,
                    at,
                    len,
                    F32,
                    SUM,
                    self.communicator,
                    self.stream.cast(),
                ))?;
            }
            Ok(nccl.check((nccl.group_end)())?)
        }
    }

    /// Makes `later` wait for what `earlier` has been given so far.
    fn order(self, earlier: CUstream, later: CUstream) -> Outcome {
        // SAFETY: the event and both streams are alive, and their context is current.
        unsafe {
            event::record(self.event, earlier)?;
            stream::wait_event(later, self.event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)?;
        }
        Ok(())
    }
}

/// One device in a group. All members must sum the same sizes in the same order.
pub struct Member {
    gpu: Gpu,
    handles: Handles,
    /// cubecl knows nothing of the other stream, so it must not reuse these before [`Self::wait`].
    in_flight: Vec<Buffer>,
}

impl Member {
    /// Joins as number `rank` of `size`. It returns when all have, so each needs a thread of its own.
    pub fn join(device: &Device, id: GroupId, rank: usize, size: usize) -> Result<Self, String> {
        let (gpu, (sender, receiver)) = (Gpu::at(device), mpsc::channel());
        let anchor = gpu.empty(1, DType::F32).handle.binding();
        let open = move |context: &mut Context| -> Outcome<Handles> {
            context.address(&anchor)?;
            let (nccl, mut communicator) = (Nccl::get()?, std::ptr::null_mut());
            // SAFETY: the pointer is to a place for one communicator.
            nccl.check(unsafe {
                (nccl.init_rank)(&mut communicator, size as i32, UniqueId(id), rank as i32)
            })?;
            Ok(Handles {
                communicator,
                stream: stream::create(stream::StreamKind::NonBlocking)?,
                event: event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?,
            })
        };
        submit(&gpu, "NCCL", Vec::new(), move |context, _| {
            Ok(sender.send(open(context).map_err(|cause| cause.to_string()))?)
        });
        dispatch(&gpu);
        let handles = receiver.recv().map_err(|cause| cause.to_string())??;
        Ok(Self { gpu, handles, in_flight: Vec::new() })
    }

    /// Starts to replace the gradient of each of `slots` with its sum over the group, once the
    /// kernels that are queued now have run.
    pub fn sum<'a>(&mut self, slots: impl Iterator<Item = &'a Arc<Slot>>) {
        self.start(slots.map(|slot| slot.padded_gradient().buffer).collect());
    }

    /// Makes the kernels that are queued from now on wait for the sums. The host does not.
    pub fn wait(&mut self) {
        let (handles, summed) = (self.handles, std::mem::take(&mut self.in_flight));
        submit(&self.gpu, "NCCL", bindings(&summed), move |context, _| {
            handles.order(handles.stream, context.stream()?)
        });
    }

    /// The sum of each member's `value`, to try the group with.
    pub fn sum_of(&mut self, value: f32) -> f32 {
        let own = HostValues::from(vec![value]).to_tensor(&self.gpu.as_burn());
        let own = Buffer::from(values_of(own));
        self.start(vec![own.clone()]);
        self.wait();
        HostValues::of(constant::<1>(self.gpu.tensor(own, [1])))[0]
    }

    fn start(&mut self, buffers: Vec<Buffer>) {
        let handles = self.handles;
        let lens: Vec<_> = buffers.iter().map(|buffer| buffer.len).collect();
        submit(&self.gpu, "NCCL", bindings(&buffers), move |context, buffers| {
            if let Err(cause) = handles.sum(context, buffers, &lens) {
                // The other GPUs would wait for this one for ever, so nothing could read an error.
                let device = context.device.index_id;
                eprintln!(
                    "error: cuda:{device} failed: {cause}. If it is out of memory, resume with a lower micro_batch."
                );
                std::process::exit(1);
            }
            Ok(())
        });
        // The other members wait for this one.
        dispatch(&self.gpu);
        self.in_flight.extend(buffers);
    }
}

fn bindings(buffers: &[Buffer]) -> Vec<BufferBinding> {
    buffers.iter().map(|buffer| buffer.handle.clone().binding()).collect()
}

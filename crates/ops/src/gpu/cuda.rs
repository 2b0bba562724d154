//! Calls of NVIDIA's libraries in the order of cubecl's own work. A call waits in the queue of the
//! device's thread like any launch, so nothing is synchronised.

use std::error::Error;
use std::ffi::c_void;

use burn_std::stream::StreamId;
use cubecl::cuda::CudaRuntime;
use cubecl_common::device::{Device, DeviceId};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_server::runtime::Runtime;
use cubecl_server::server::{BufferBinding, ServerError, ServerStorage};
use cubecl_server::stream::{WriteScoped, failed_writing};
use cudarc::driver::sys::CUstream;

use super::device::Gpu;

type Server = <CudaRuntime as Runtime>::Server;
pub(super) type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// A device, on its own thread.
pub(super) struct Context<'a> {
    server: &'a mut Server,
    stream: StreamId,
    pub(super) device: DeviceId,
}

impl Context<'_> {
    /// This also makes the device's context current.
    pub(super) fn address(&mut self, memory: &BufferBinding) -> Outcome<*mut c_void> {
        Ok(self.server.get_resource(memory.clone(), self.stream)?.resource().ptr as *mut c_void)
    }

    /// The stream of cubecl's kernels.
    pub(super) fn stream(&mut self) -> Outcome<CUstream> {
        Ok(self.server.write_streams().resolve(self.stream, [].iter())?.current().sys)
    }
}

/// Queues `call` of `library`. As with a kernel, a failure is reported when something reads the
/// memory that it `writes`.
pub(super) fn submit(
    gpu: &Gpu,
    library: &'static str,
    writes: Vec<BufferBinding>,
    call: impl FnOnce(&mut Context, &[BufferBinding]) -> Outcome + Send + 'static,
) {
    let (device, stream) = (id_of(gpu), StreamId::current());
    DeviceHandle::<Server>::new(device).submit(move |server| {
        if let Err(cause) = call(&mut Context { server, stream, device }, &writes) {
            let error = cause.downcast::<ServerError>().map_or_else(
                |cause| ServerError::Generic {
                    reason: format!("{library} failed: {cause}"),
                    backtrace: Default::default(),
                },
                |error| *error,
            );
            failed_writing(server, stream, writes, error);
        }
    });
}

/// Hands the queue to the device's thread, which otherwise gets it only when it is full.
pub(super) fn dispatch(gpu: &Gpu) {
    DeviceHandle::<Server>::new(id_of(gpu)).flush_queue();
}

fn id_of(gpu: &Gpu) -> DeviceId {
    let cubecl::Device::Cuda(device) = &gpu.device else {
        panic!("NVIDIA's libraries run on CUDA")
    };
    device.to_id()
}

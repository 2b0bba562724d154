//! Stands in for NVIDIA's driver, cuBLAS and NCCL, so that kiln's CUDA path runs with no GPU. Kernels are
//! compiled and counted, but never run.
//!
//! There are four GPUs, of the architecture `DRIVER_ARCH`: 80 or 90. The folder `DRIVER_OUT` gets each
//! module's PTX, and `gpu-N.txt` for each GPU in use, with a line for each launch, product, sum, wait
//! and allocation.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

type Address = *mut c_void;

#[repr(C)]
struct Id([u8; 128]);

unsafe extern "C" {
    fn calloc(count: usize, size: usize) -> Address;
    fn free(memory: Address);
}

static OUT: LazyLock<PathBuf> = LazyLock::new(|| std::env::var("DRIVER_OUT").unwrap().into());
static LAST_READ: AtomicUsize = AtomicUsize::new(0);
static MODULES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The thread's context. A thread that only waits for a read has none.
    static GPU: Cell<Option<usize>> = const { Cell::new(None) };
}

fn record(call: String) {
    let path = OUT.join(format!("gpu-{}.txt", GPU.get().unwrap_or(LAST_READ.load(Ordering::Relaxed))));
    let mut file = File::options().append(true).create(true).open(path).unwrap();
    file.write_all((call + "\n").as_bytes()).unwrap();
}

/// Functions that succeed. Each names only the leading arguments that it uses.
macro_rules! functions {
    ($([$($name:ident),+] $arguments:tt $body:block)*) => {
        $($(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name $arguments -> i32 {
            #[allow(unused_unsafe)]
            unsafe { $body };
            0
        })+)*
    };
}

functions! {
    [cuInit, cuFuncSetAttribute, cuEventRecord, cuEventDestroy_v2,
        cublasSetStream_v2, cublasSetMathMode, ncclGroupStart, ncclGroupEnd, ncclGetErrorString] () {}
    [cuDevicePrimaryCtxRetain] (context: *mut usize, device: i32) {
        *context = device as usize + 1;
        GPU.set(Some(device as usize));
        record("open".into())
    }
    [cuCtxSetCurrent] (context: usize) { GPU.set(Some(context - 1)) }
    [cuStreamWaitEvent] () { record("order".into()) }
    [ncclGetUniqueId] (id: *mut [u8; 128]) { *id = [std::process::id() as u8; 128] }
    [ncclCommInitRank] (_communicator: Address, size: i32, id: Id, rank: i32) {
        record(format!("join as {rank} of {size} in group {}", id.0[127]))
    }
    [ncclAllReduce] (_from: Address, _to: Address, len: usize) { record(format!("sum {len}")) }
    [cuStreamCreate, cuEventCreate, cublasCreate_v2] (handle: *mut usize) {
        *handle = 1
    }
    [cuDriverGetVersion] (version: *mut i32) { *version = 13000 }
    [cuDeviceGetCount] (count: *mut i32) { *count = 4 }
    [cuDeviceGet] (device: *mut i32, number: i32) { *device = number }
    [cuDeviceGetPCIBusId] (id: *mut u8, _len: i32, device: i32) {
        id.copy_from(format!("0000:0{device}:00.0\0").as_ptr(), 13)
    }
    [cuDeviceGetName] (name: *mut c_char) { name.copy_from(c"stand-in".as_ptr(), 9) }
    [cuDeviceTotalMem_v2] (bytes: *mut usize) { *bytes = 80 << 30 }
    [cuDeviceGetAttribute] (value: *mut i32, attribute: i32) {
        let arch: i32 = std::env::var("DRIVER_ARCH").unwrap().parse().unwrap();
        // The numbers of `CUdevice_attribute`.
        *value = match attribute {
            1..=3 => 1024,
            4 => 64,
            5 => i32::MAX,
            6 | 7 => 65535,
            10 => 32,
            16 => 132,
            75 => arch / 10,
            76 => arch % 10,
            97 => (if arch == 90 { 227 } else { 163 }) << 10,
            _ => 0,
        }
    }
    [cuMemAlloc_v2] (memory: *mut Address, bytes: usize) {
        record(format!("allocate {bytes}"));
        *memory = calloc(bytes, 1)
    }
    [cuMemAllocHost_v2] (memory: *mut Address, bytes: usize) { *memory = calloc(bytes, 1) }
    [cuMemFree_v2, cuMemFreeHost] (memory: Address) { free(memory) }
    // Device memory stays zero, so its pages are never touched.
    [cuMemcpyHtoDAsync_v2, cuMemcpyDtoDAsync_v2, cuMemcpy2DAsync_v2] () {}
    [cuMemcpyDtoHAsync_v2] (to: Address, _from: Address, bytes: usize) {
        LAST_READ.store(GPU.get().unwrap(), Ordering::Relaxed);
        record("read".into());
        to.write_bytes(0, bytes)
    }
    [cuEventSynchronize, cuStreamSynchronize] () { record("wait".into()) }
    [cuModuleLoadData] (module: *mut usize, ptx: *const c_char) {
        *module = MODULES.fetch_add(1, Ordering::Relaxed) + 1;
        std::fs::write(OUT.join(format!("{}.ptx", *module)), CStr::from_ptr(ptx).to_bytes()).unwrap()
    }
    [cuModuleGetFunction] (function: *mut *mut c_char, _module: *mut c_void, name: *const c_char) {
        *function = CStr::from_ptr(name).to_owned().into_raw()
    }
    [cuLaunchKernel] (function: *const c_char) {
        record(format!("launch {}", CStr::from_ptr(function).to_str().unwrap()))
    }
    [cublasGemmEx] () { record("launch cublas".into()) }
}

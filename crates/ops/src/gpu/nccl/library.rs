//! The few functions of NCCL that kiln calls, as `nccl.h` declares them. cudarc's loader looks only
//! for `libnccl.so`, which neither NVIDIA's run-time package nor its wheel has.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

/// `ncclFloat32` and `ncclSum`.
pub(super) const F32: c_int = 7;
pub(super) const SUM: c_int = 0;

pub(super) type Communicator = *mut c_void;
type Stream = *mut c_void;

#[repr(C)]
pub(super) struct UniqueId(pub(super) super::GroupId);

pub(super) struct Nccl {
    pub(super) get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    /// The size, the group, and the rank.
    pub(super) init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int,
    /// From, to, the count, the type and the operation.
    pub(super) all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        Communicator,
        Stream,
    ) -> c_int,
    pub(super) group_start: unsafe extern "C" fn() -> c_int,
    pub(super) group_end: unsafe extern "C" fn() -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Nccl {
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Nccl, libloading::Error>> = LazyLock::new(Nccl::load);
        let fix = "libnccl.so.2 was not found; install NCCL, and add its folder to LD_LIBRARY_PATH";
        LOADED.as_ref().map_err(|_| fix.into())
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: each field has its function's type, and the library stays loaded beside them.
        unsafe {
            let library = Library::new("libnccl.so.2")?;
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                error_string: *library.get("ncclGetErrorString")?,
                _library: library,
            })
        }
    }

    /// What a function returned.
    pub(super) fn check(&self, status: c_int) -> Result<(), String> {
        // SAFETY: NCCL has a static text for every status.
        let text = || unsafe { CStr::from_ptr((self.error_string)(status)) };
        if status == 0 { Ok(()) } else { Err(text().to_string_lossy().into()) }
    }
}

//! Products by cuBLAS, on cubecl's own stream.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use burn::tensor::DType;
use cubecl_common::device::DeviceId;
use cubecl_server::server::BufferBinding;
use cudarc::cublas::{result, sys};

use super::{Matrix, Operand, Span};
use crate::gpu::cuda::{Context, Outcome, submit};

thread_local! {
    /// A handle for each device and stream, kept as long as the process.
    static HANDLES: RefCell<HashMap<(DeviceId, usize), sys::cublasHandle_t>> = RefCell::default();
}

/// A row-major matrix in device memory.
pub(super) struct Place {
    memory: BufferBinding,
    dtype: DType,
    pitch: i32,
}

impl Place {
    pub(super) fn of(matrix: &Matrix) -> Self {
        let memory = matrix.buffer.handle.clone().binding();
        Self { memory, dtype: matrix.dtype, pitch: matrix.pitch() as i32 }
    }

    pub(super) fn of_gradient(gradient: &Span) -> Self {
        let offset = (gradient.start * DType::F32.size()) as u64;
        let memory = gradient.buffer.handle.clone().offset_start(offset).binding();
        Self { memory, dtype: DType::F32, pitch: gradient.pitch as i32 }
    }

    fn data_type(&self) -> sys::cudaDataType {
        match self.dtype {
            DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
            DType::F16 => sys::cudaDataType::CUDA_R_16F,
            _ => sys::cudaDataType::CUDA_R_32F,
        }
    }
}

struct Call {
    /// The left operand, the right one and the result.
    places: [Place; 3],
    transposed: [bool; 2],
    /// The result's rows and columns, and the length of each sum.
    sizes: [i32; 3],
    adds: bool,
}

/// `out = left · right`, or with `adds`, `out += left · right`.
pub(super) fn multiply(left: Operand, right: Operand, out: Place, adds: bool) {
    let ([rows, inner], [_, columns]) = (left.shape(), right.shape());
    let call = Call {
        places: [Place::of(left.matrix), Place::of(right.matrix), out],
        transposed: [left.is_transposed, right.is_transposed],
        sizes: [rows, columns, inner].map(|size| size as i32),
        adds,
    };
    let writes = vec![call.places[2].memory.clone()];
    submit(&left.matrix.gpu, "cuBLAS", writes, move |context, _| call.run(context));
}

impl Call {
    fn run(&self, context: &mut Context) -> Outcome {
        let mut address = |place: &Place| context.address(&place.memory);
        let [left, right, out] = &self.places;
        let (left_at, right_at, out_at) = (address(left)?, address(right)?, address(out)?);
        let stream = context.stream()?;
        let handle = HANDLES.with_borrow_mut(|handles| {
            match handles.entry((context.device, stream.addr())) {
                Entry::Occupied(known) => Ok(*known.get()),
                Entry::Vacant(new) => open(stream.cast()).map(|handle| *new.insert(handle)),
            }
        })?;

        let [left_op, right_op] = self.transposed.map(|is_transposed| match is_transposed {
            true => sys::cublasOperation_t::CUBLAS_OP_T,
            false => sys::cublasOperation_t::CUBLAS_OP_N,
        });
        let ([rows, columns, inner], one, kept) = (self.sizes, 1f32, f32::from(self.adds));
        // SAFETY: each place holds its matrix, and is freed only in this stream's order.
        // cuBLAS is column-major, so it is asked for outᵀ = rightᵀ · leftᵀ.
        unsafe {
            result::gemm_ex(
                handle,
                right_op,
                left_op,
                columns,
                rows,
                inner,
                (&raw const one).cast(),
                right_at,
                right.data_type(),
                right.pitch,
                left_at,
                left.data_type(),
                left.pitch,
                (&raw const kept).cast(),
                out_at,
                out.data_type(),
                out.pitch,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )?;
        }
        Ok(())
    }
}

fn open(stream: sys::cudaStream_t) -> Result<sys::cublasHandle_t, result::CublasError> {
    let handle = result::create_handle()?;
    // SAFETY: the handle is new, and cubecl keeps its streams for good.
    unsafe {
        result::set_stream(handle, stream)?;
        // By default, cuBLAS may add the parts of a split sum in bf16.
        let f32_sums = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        sys::cublasSetMathMode(handle, f32_sums).result()?;
    }
    Ok(handle)
}

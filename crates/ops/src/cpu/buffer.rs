//! Aligned buffers that return to a pool when dropped.
//!
//! A step makes the same large temporaries as the step before. Fresh ones would each cost page
//! faults and zeroing, whatever allocator the program uses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use burn::backend::flex::FlexTensor;
use burn::tensor::{Shape, TensorData};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use bytemuck::{Pod, Zeroable};

use super::simd::Element;
use crate::weights::lock;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

// SAFETY: 64 bytes with no padding, for which every bit pattern is valid.
unsafe impl Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl Pod for CacheLine {}

type Lines = Vec<CacheLine>;

/// Counts are in cache lines.
struct Pool {
    idle: BTreeMap<usize, Vec<Lines>>,
    idle_lines: usize,
}

static LARGE: Mutex<Pool> = Mutex::new(Pool::EMPTY);

thread_local! {
    /// A head of attention takes dozens of these, so threads would queue at one lock for them.
    static SMALL: RefCell<Pool> = const { RefCell::new(Pool::EMPTY) };
}

/// 64 KiB.
const MOST_SMALL_LINES: usize = 1 << 10;
/// A thread that frees what others have taken keeps 4 MiB of it.
const MOST_IDLE_SMALL_LINES: usize = 1 << 16;
/// Idle memory beyond 1 GiB is given back, so that shapes which never recur cannot pile up.
const MOST_IDLE_LINES: usize = 1 << 24;

impl Pool {
    const EMPTY: Self = Self { idle: BTreeMap::new(), idle_lines: 0 };

    /// Lends the pool for buffers of `lines`. A thread that is ending has none for small ones.
    fn with<R>(lines: usize, borrower: impl FnOnce(&mut Self) -> R) -> Option<R> {
        match lines {
            ..=MOST_SMALL_LINES => SMALL.try_with(|pool| borrower(&mut pool.borrow_mut())).ok(),
            _ => Some(borrower(&mut lock(&LARGE))),
        }
    }

    /// An idle buffer of `lines` to twice as many.
    fn take(&mut self, lines: usize) -> Option<Lines> {
        let found = self.idle.range_mut(lines..=2 * lines).find_map(|(_, list)| list.pop());
        match &found {
            Some(buffer) => self.idle_lines -= buffer.len(),
            None if self.idle_lines > MOST_IDLE_LINES => *self = Self::EMPTY,
            None => {}
        }
        found
    }

    fn put(&mut self, buffer: Lines) {
        if buffer.len() <= MOST_SMALL_LINES && self.idle_lines > MOST_IDLE_SMALL_LINES {
            *self = Self::EMPTY;
        }
        self.idle_lines += buffer.len();
        self.idle.entry(buffer.len()).or_default().push(buffer);
    }
}

pub(crate) struct Buffer<T> {
    lines: Lines,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` values left over from earlier use: the caller overwrites each one that it reads.
    pub(crate) fn dirty(len: usize) -> Self {
        let needed = (len * size_of::<T>()).div_ceil(size_of::<CacheLine>()).max(1);
        // Sixteen sizes to each doubling let nearly equal requests share buffers.
        let count = needed.next_multiple_of((needed.next_power_of_two() / 32).max(1));
        let reused = Pool::with(count, |pool| pool.take(count)).flatten();
        let lines = reused.unwrap_or_else(|| bytemuck::zeroed_vec(count));
        Self { lines, len, element: PhantomData }
    }

    pub(crate) fn zeroed(len: usize) -> Self {
        let mut buffer = Self::dirty(len);
        buffer.fill(T::zeroed());
        buffer
    }

    pub(crate) fn into_tensor(self, shape: impl Into<Shape>) -> FlexTensor {
        let len = self.len * size_of::<T>();
        // SAFETY: the controller's memory is `len` initialised bytes.
        let bytes = unsafe { Bytes::from_controller(Box::new(self), len) };
        FlexTensor::from_data(TensorData::from_bytes(bytes, shape, T::dtype()))
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        Pool::with(lines.len(), |pool| pool.put(lines));
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];
    #[inline(always)]
    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl<T: Element> AllocationController for Buffer<T> {
    fn alloc_align(&self) -> usize {
        // burn asks this to allocate a copy, and refuses more than its widest element needs.
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the same bytes, read as possibly uninitialised.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), size_of_val(&**self)) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let len = size_of_val(&**self);
        // SAFETY: the same bytes; the trait forbids the caller to write uninitialised ones.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), len) })
    }
}

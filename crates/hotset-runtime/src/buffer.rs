//! Scratch arrays that are sized for the worst case, and cost only what is touched.

use std::{
    io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use hotset_topology::os::Region;

/// A zeroed, page-aligned array.
#[derive(Debug)]
pub(crate) struct Buffer<T>(Region, PhantomData<T>);

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self(Region::sparse(len.saturating_mul(size_of::<T>()))?, PhantomData))
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

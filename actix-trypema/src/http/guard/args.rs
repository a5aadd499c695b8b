//! Turns the values of `arg(..)` into a key or an amount.

use std::{fmt::Display, num::NonZero};

/// The plain key for `key = arg(..)`.
pub fn key_of(value: &(impl Display + ?Sized)) -> String {
    value.to_string()
}

/// The value of `cost = arg(..)` or of a rate.
pub struct Amount<'a, T>(pub &'a T);

impl Amount<'_, u64> {
    /// Being inherent, this is tried first, which makes `arg(if pro { 100 } else { 10 })` a `u64`
    /// where it would otherwise be an `i32`.
    #[must_use]
    pub fn amount(self) -> u64 {
        *self.0
    }
}

/// [`Amount::amount`] for the other types.
pub trait AnyUnsigned<T> {
    /// The value, saturated.
    fn amount(self) -> u64
    where
        T: Unsigned;
}

impl<T> AnyUnsigned<T> for Amount<'_, T> {
    fn amount(self) -> u64
    where
        T: Unsigned,
    {
        self.0.saturated()
    }
}

/// A type that a cost or a limit may have.
#[diagnostic::on_unimplemented(
    message = "a cost or a limit must be an unsigned integer, not `{Self}`",
    label = "not an unsigned integer",
    note = "convert it, and decide what a negative value means: `u64::try_from(value).unwrap_or(0)`"
)]
pub trait Unsigned {
    /// The value, or `u64::MAX` if it is larger.
    fn saturated(&self) -> u64;
}

macro_rules! unsigned {
    ($($integer:ty)*) => {$(
        #[diagnostic::do_not_recommend]
        impl Unsigned for $integer {
            fn saturated(&self) -> u64 {
                u64::try_from(*self).unwrap_or(u64::MAX)
            }
        }

        #[diagnostic::do_not_recommend]
        impl Unsigned for NonZero<$integer> {
            fn saturated(&self) -> u64 {
                self.get().saturated()
            }
        }
    )*};
}

unsigned!(u8 u16 u32 u64 u128 usize);

#[diagnostic::do_not_recommend]
impl<T: Unsigned> Unsigned for &T {
    fn saturated(&self) -> u64 {
        T::saturated(self)
    }
}

//! Turns the values of `arg(..)` into a key or an amount.

use std::{fmt::Display, num::NonZero, rc::Rc, sync::Arc};

use crate::limit::Limit;

/// A type that `key = arg(..)` may have.
#[diagnostic::on_unimplemented(
    message = "a key must be `Display`, and `{Self}` is not",
    label = "not `Display`",
    note = "for an `Option`, write `key = arg_or_ip(..)`, which counts `None` by address"
)]
pub trait KeyValue {
    /// The plain key.
    fn text(&self) -> String;
}

#[diagnostic::do_not_recommend]
impl<T: Display + ?Sized> KeyValue for T {
    fn text(&self) -> String {
        self.to_string()
    }
}

/// The plain key for `key = arg(..)`.
pub fn key_of(value: &(impl KeyValue + ?Sized)) -> String {
    value.text()
}

/// The plain key for `key = arg_or_ip(..)`.
pub fn optional_key_of(value: &Option<impl Display>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

/// A type that `limit = arg(..)` may have without a `window`.
#[diagnostic::on_unimplemented(
    message = "without a `window`, this must be a `Limit` or a reference to one, not `{Self}`",
    label = "not a `Limit`",
    note = "for a number, add a window, as in `window = \"15m\"`"
)]
pub trait Plan {
    /// The limit.
    fn plan(&self) -> &Limit;
}

impl Plan for Limit {
    fn plan(&self) -> &Limit {
        self
    }
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Plan> Plan for $pointer {
            fn plan(&self) -> &Limit {
                T::plan(self)
            }
        }
    )*};
}

pointers!(&T, Arc<T>, Rc<T>, Box<T>);

/// The limit for `limit = arg(..)`.
pub fn plan_of(value: &impl Plan) -> Limit {
    value.plan().clone()
}

/// The value of a cost or of a rate.
pub struct Amount<'a, T>(pub &'a T);

// Being inherent, these are tried first, which makes `arg(if pro { 100 } else { 10 })` a `u64` where
// it would otherwise be an `i32`.
#[expect(missing_docs, reason = "they are the methods of `AnyAmount`")]
impl Amount<'_, u64> {
    #[must_use]
    pub fn amount(self) -> u64 {
        *self.0
    }

    #[must_use]
    pub fn limit(self) -> Option<u64> {
        Some(*self.0)
    }
}

#[expect(missing_docs, reason = "it is a method of `AnyAmount`")]
impl Amount<'_, Option<u64>> {
    #[must_use]
    pub fn limit(self) -> Option<u64> {
        *self.0
    }
}

/// Reads an [`Amount`] of any type, saturated.
pub trait AnyAmount<T> {
    /// As a cost, or a limit that is always there.
    fn amount(self) -> u64
    where
        T: Unsigned;

    /// As a limit.
    fn limit(self) -> Option<u64>
    where
        T: MaybeUnsigned;
}

impl<T> AnyAmount<T> for Amount<'_, T> {
    fn amount(self) -> u64
    where
        T: Unsigned,
    {
        self.0.saturated()
    }

    fn limit(self) -> Option<u64>
    where
        T: MaybeUnsigned,
    {
        self.0.limit()
    }
}

/// A type that a cost may have.
#[diagnostic::on_unimplemented(
    message = "this must be an unsigned integer, not `{Self}`",
    label = "not an unsigned integer",
    note = "convert it; in `arg(..)`, `u64::try_from(value).map_err(ErrorBadRequest)?` turns a \
            negative value away"
)]
pub trait Unsigned {
    /// The value, or `u64::MAX` if it is larger.
    fn saturated(&self) -> u64;
}

/// A type that a limit in `arg(..)` may have.
#[diagnostic::on_unimplemented(
    message = "a limit must be an unsigned integer or an `Option` of one, not `{Self}`",
    label = "not a limit",
    note = "convert it with `u64::try_from`; 0 refuses every request, and `None` means no limit"
)]
pub trait MaybeUnsigned {
    /// The value, if there is one.
    fn limit(&self) -> Option<u64>;
}

#[diagnostic::do_not_recommend]
impl<T: MaybeUnsigned> MaybeUnsigned for Option<T> {
    fn limit(&self) -> Option<u64> {
        self.as_ref()?.limit()
    }
}

#[diagnostic::do_not_recommend]
impl<T: MaybeUnsigned> MaybeUnsigned for &T {
    fn limit(&self) -> Option<u64> {
        T::limit(self)
    }
}

macro_rules! unsigned {
    ($($integer:ty)*) => {$(
        unsigned!(@one $integer);
        unsigned!(@one NonZero<$integer>, get);
    )*};
    (@one $number:ty $(, $get:ident)?) => {
        #[diagnostic::do_not_recommend]
        impl Unsigned for $number {
            fn saturated(&self) -> u64 {
                u64::try_from((*self)$(.$get())?).unwrap_or(u64::MAX)
            }
        }

        #[diagnostic::do_not_recommend]
        impl MaybeUnsigned for $number {
            fn limit(&self) -> Option<u64> {
                Some(self.saturated())
            }
        }
    };
}

unsigned!(u8 u16 u32 u64 u128 usize);

#[diagnostic::do_not_recommend]
impl<T: Unsigned> Unsigned for &T {
    fn saturated(&self) -> u64 {
        T::saturated(self)
    }
}

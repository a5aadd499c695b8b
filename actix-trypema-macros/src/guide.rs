//! A page of the manual as rustdoc needs it.

use std::{env, fs, path::Path};

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, Ident, Result};

/// The text of `docs/<name>.md`, in which a link to another page leads to that page's module.
pub fn page(name: &Ident) -> Result<TokenStream> {
    let file = format!("docs/{name}.md").replace('_', "-");
    let path = Path::new(&env::var("CARGO_MANIFEST_DIR").unwrap_or_default()).join(file);
    let text = fs::read_to_string(path).map_err(|error| Error::new(name.span(), error))?;
    let link = |part: &str| match part.split_once(".md") {
        Some((page, rest)) if page.bytes().all(|it| it.is_ascii_lowercase() || it == b'-') => {
            format!("crate::guide::{}{rest}", page.replace('-', "_"))
        }
        _ => part.to_owned(),
    };
    // rustdoc would not copy a picture.
    let text = text.lines().filter(|line| !line.starts_with("![")).collect::<Vec<_>>().join("\n");
    let text = text.split("](").map(link).collect::<Vec<_>>().join("](");
    Ok(quote!(#text))
}

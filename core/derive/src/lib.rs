//! The derive macro of `coracle::nn::Module`, and an attribute that coracle itself uses.

mod ops;

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Data, DeriveInput, Error, Field, Member, Result, ext::IdentExt, parse_macro_input, parse_quote,
    spanned::Spanned,
};

/// Implements `Module` for a struct by visiting each field under its name.
///
/// Every field must be a module, so that none is left out by accident. Plain numbers count as
/// modules with nothing in them. Mark any other field `#[module(skip)]`, and give one another name
/// with `#[module(name = "...")]`.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    implement(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

/// For coracle's own ops: has anomaly mode know each call by its name and place. It goes on a function, on an `impl` for its
/// public functions, or on that of `Layer`.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn ops(_: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    ops::mark(parse_macro_input!(item)).into()
}

fn implement(mut input: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new(input.ident.span(), "Module can be derived only for a struct"));
    };
    let is_generic = input.generics.type_params().next().is_some();
    let mut visits = Vec::new();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        let Some(name) = name_of(field, &member)? else { continue };
        let kind = &field.ty;
        visits.push(quote_spanned!(kind.span()=> visitor.child(#name, &self.#member);));
        if is_generic {
            input
                .generics
                .make_where_clause()
                .predicates
                .push(parse_quote!(#kind: ::coracle::nn::Module));
        }
    }
    let (name, (parameters, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::coracle::nn::Module for #name #arguments #bounds {
            fn visit(&self, visitor: &mut ::coracle::nn::Visitor<'_>) {
                #(#visits)*
            }
        }
    })
}

/// `None` if the field is skipped.
fn name_of(field: &Field, member: &Member) -> Result<Option<String>> {
    let mut name = Some(match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(position) => position.index.to_string(),
    });
    for attribute in field.attrs.iter().filter(|it| it.path().is_ident("module")) {
        attribute.parse_nested_meta(|setting| {
            name = match setting.path.get_ident() {
                Some(key) if key == "skip" => None,
                Some(key) if key == "name" => {
                    Some(setting.value()?.parse::<syn::LitStr>()?.value())
                }
                _ => return Err(setting.error("expected `skip` or `name = \"...\"`")),
            };
            Ok(())
        })?;
    }
    Ok(name)
}

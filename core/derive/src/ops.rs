//! The attribute `ops`.

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{Attribute, Block, ImplItem, Item, Type, Visibility, parse_quote};

fn mark_function(name: &str, attributes: &mut Vec<Attribute>, body: &mut Block) {
    if !attributes.iter().any(|it| it.path().is_ident("track_caller")) {
        attributes.push(parse_quote!(#[cfg_attr(feature = "anomaly", track_caller)]));
    }
    let entry = parse_quote! {
        #[cfg(feature = "anomaly")]
        let _call = crate::tensor::autograd::anomaly::enter(#name);
    };
    body.stmts.insert(0, entry);
}

pub fn mark(mut item: Item) -> TokenStream {
    match &mut item {
        Item::Fn(function) => {
            mark_function(&function.sig.ident.to_string(), &mut function.attrs, &mut function.block)
        }
        Item::Impl(block) => {
            let layer = match (&block.trait_, &*block.self_ty) {
                (Some(_), Type::Path(it)) => it.path.segments.last().map(|it| it.ident.to_string()),
                _ => None,
            };
            for member in &mut block.items {
                // The body of an async function runs later, and from elsewhere.
                if let ImplItem::Fn(function) = member
                    && (layer.is_some() || matches!(function.vis, Visibility::Public(_)))
                    && function.sig.asyncness.is_none()
                {
                    let name = layer.clone().unwrap_or_else(|| function.sig.ident.to_string());
                    mark_function(&name, &mut function.attrs, &mut function.block);
                }
            }
        }
        _ => {}
    }
    item.into_token_stream()
}

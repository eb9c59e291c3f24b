//! Lets a tenant's id be bound in SQL, and lets it and some enums be read from a text column.

use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::postgres::{PgArgumentBuffer, PgHasArrayType, PgTypeInfo, PgValueRef};
use sqlx::{Decode, Encode, Postgres, Type};

use crate::api::{Ranking, Relation, Role};
use crate::state::{Purpose, State};
use crate::version::ToolStatus;
use crate::{Status, TenantId, credential};

/// `$convert` makes the type, or an error, from the column's text.
macro_rules! stored_as_text {
    ($($name:ty),+ => $convert:expr) => {$(
        impl Type<Postgres> for $name {
            fn type_info() -> PgTypeInfo {
                <str as Type<Postgres>>::type_info()
            }

            fn compatible(other: &PgTypeInfo) -> bool {
                <str as Type<Postgres>>::compatible(other)
            }
        }

        impl<'r> Decode<'r, Postgres> for $name {
            fn decode(value: PgValueRef<'r>) -> Result<Self, BoxDynError> {
                $convert(<&str as Decode<Postgres>>::decode(value)?)
            }
        }
    )+};
}

stored_as_text! {
    credential::Kind, Purpose, Ranking, Relation, Role, State, Status, ToolStatus => parse_word
}
stored_as_text! { TenantId => read_tenant_id }

fn parse_word<T>(word: &str) -> Result<T, BoxDynError>
where
    T: std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>,
{
    Ok(word.parse()?)
}

/// A stored id is not checked, since it may be the empty one.
fn read_tenant_id(text: &str) -> Result<TenantId, BoxDynError> {
    Ok(TenantId(text.to_owned()))
}

impl PgHasArrayType for TenantId {
    fn array_type_info() -> PgTypeInfo {
        String::array_type_info()
    }
}

impl Encode<'_, Postgres> for TenantId {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        <&str as Encode<Postgres>>::encode(&self.0, buffer)
    }
}

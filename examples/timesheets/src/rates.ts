export enum Role {
  Designer = "designer",
  Engineer = "engineer",
}

export const CENTS_AN_HOUR: Record<Role, number> = { [Role.Designer]: 9000, [Role.Engineer]: 11000 };

export function centsFor(role: Role, minutes: number): number {
  return Math.round((CENTS_AN_HOUR[role] * minutes) / 60);
}

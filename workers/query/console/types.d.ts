// The parts of the API's records that the console reads. /openapi.json has all of them.

type Box = [number, number, number, number];

interface Named {
  identity: string | null;
  person_id: string | null;
  person_name: string | null;
}

interface StoredFace extends Named {
  face_id: string;
  photo: string;
  page: number | null;
  box: Box | null;
  rejected: string | null;
}

interface Hit extends Named {
  face_id: string;
  photo: string;
  score: number;
  match: boolean;
  copy_count: number;
}

interface FaceResult {
  box: Box;
  page: number | null;
  rejected: string | null;
  unreadable: boolean;
  more_matches: boolean;
  hits: Hit[];
}

interface Person {
  person_id: string;
  name: string | null;
  faces: number;
  photos: number;
  face_id: string;
}

interface ListedPhoto {
  photo: string;
  taken: string | null;
  face_ids: string[];
  labelled: boolean;
}

interface Receipt {
  faces_erased: number;
  would_erase: { face_id: string; photo: string; identity: string | null }[];
  source_photos: string[];
  may_remain: number;
  likely_appearances: Hit[];
}

interface Findings {
  total: number;
  same_person: { identities: [string, string]; faces: [string, string] }[];
  misfit_faces: { face_id: string; photo: string; identity: string; suggested: string | null }[];
  likely_merges: { people: [Person, Person]; faces: [string, string] }[];
  next: string | null;
}

interface Status {
  photos: number;
  photos_by_status: Record<string, number>;
  faces: number;
  identities: number;
  model: string | null;
  fpir: number;
  true_match_rate: number | null;
  threshold_basis: string;
  rejections: Record<string, number>;
  failures: Record<string, number>;
  erasures_purged: boolean;
}

interface JobRecord {
  time: string;
  photos: number;
  faces: number;
  did: string[];
}

/** One showing of a view. */
interface Visit {
  /** The parts of the address after the view's name. */
  path: string[];
  query: URLSearchParams;
  /** Aborted when the user leaves. */
  signal: AbortSignal;
  admin: boolean;
  /** Shows the same address afresh. */
  reload: () => void;
}

type Child = Node | string | null | false | undefined;
type Query = Record<string, string | number | boolean | null | undefined>;

/** An upright picture from the server, and the size in pixels that its faces' boxes refer to. */
interface Picture {
  bitmap: ImageBitmap;
  width: number;
  height: number;
}

// JSON values in Web Storage, with an in-memory fallback for browsers that deny it.
class JsonStore {
  #unsaved = new Map();
  #storageName;

  // The storage is looked up on each use, because reading window.localStorage can throw.
  constructor(storageName) {
    this.#storageName = storageName;
  }

  get(key) {
    try {
      return this.#unsaved.get(key) ?? JSON.parse(window[this.#storageName].getItem(key));
    } catch {
      return null;
    }
  }

  // Return whether the browser persisted the value.
  set(key, value) {
    try {
      window[this.#storageName].setItem(key, JSON.stringify(value));
      this.#unsaved.delete(key);
    } catch {
      this.#unsaved.set(key, value);
    }
    return !this.#unsaved.has(key);
  }

  keys() {
    try {
      return new Set([...this.#unsaved.keys(), ...Object.keys(window[this.#storageName])]).values();
    } catch {
      return this.#unsaved.keys();
    }
  }
}

export const localStore = new JsonStore("localStorage");
export const sessionStore = new JsonStore("sessionStorage");
